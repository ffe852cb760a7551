"""Runs jobs in parallel processes until a deadline. While one of them times something, all the others are paused."""

import re
import signal
import time
from collections.abc import Mapping
from multiprocessing.connection import wait
from typing import TextIO

from fastfusion.bench.harness.results import FAILED, NOT_RUN, OK
from fastfusion.bench.qualify.jobs import Backlog, Job
from fastfusion.bench.qualify.ledger import Ledger, verdict
from fastfusion.bench.qualify.worker import END, PAUSE, RESUME, ROW, Worker

TICK_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 60
_OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED|ALLOCATION_FAILED")


class Runner:
    def __init__(self, backlog: Backlog, ledger: Ledger, environment: Mapping[str, str], log: TextIO) -> None:
        self.backlog, self.ledger, self.environment, self.log = backlog, ledger, environment, log
        self.busy: list[Worker] = []
        self.idle: list[Worker] = []

    def run(self, deadline: float) -> None:
        """`deadline` is on the clock of `time.monotonic`."""
        self.deadline = deadline
        try:
            while time.monotonic() < deadline and self._fill():
                wait([worker.connection for worker in self.busy], TICK_SECONDS)
                for worker in list(self.busy):
                    self._attend(worker)
        finally:
            for worker in self.busy + self.idle:
                worker.signal(signal.SIGKILL)
            for worker in self.busy + self.idle:
                worker.kill()
        for worker in self.busy:
            self._record_unfinished(worker, "the time ran out")

    def _record_unfinished(self, worker: Worker, cause: str) -> None:
        status, note = verdict(worker.rows, "")
        ending = (status, note) if status == FAILED else (NOT_RUN, cause)
        self.ledger.record(worker.job, worker.rows, *ending, time.monotonic() - worker.started)

    def _fill(self) -> bool:
        """Starts what can be started, and says whether anything is running."""
        while job := self.backlog.take([worker.job for worker in self.busy]):
            self.busy.append(self._worker_for(job))
            self.busy[-1].start(job)
        return bool(self.busy)

    def _worker_for(self, job: Job) -> Worker:
        is_whole = job.gib >= self.backlog.gib
        if self.idle and job.own_process is None and not is_whole:
            return self.idle.pop()
        while self.idle and (is_whole or len(self.busy) + len(self.idle) >= self.backlog.processes):
            self.idle.pop().kill()  # even an idle process holds GPU memory
        return Worker({**self.environment, **(job.own_process or {})})

    def _attend(self, worker: Worker) -> str | None:
        """Acts on the worker's next message, and returns its kind."""
        kind, content = worker.receive()
        if kind is None and time.monotonic() - worker.started > worker.job.seconds:
            kind, content = END, f"it hung, and was killed after {worker.job.seconds:g} s"
        if kind == ROW:
            worker.rows.append(content)
            self._record_unfinished(worker, "it was interrupted")
        elif kind == PAUSE:
            self._leave_alone(worker)
        elif kind == END:
            self._end(worker, content)
        return kind

    def _leave_alone(self, worker: Worker) -> None:
        others, since = [other for other in self.busy if other is not worker], time.monotonic()
        for other in others:
            other.signal(signal.SIGSTOP)
        worker.send(None)
        while self._attend(worker) not in (RESUME, END):
            if time.monotonic() >= self.deadline:
                return  # they stay paused until they are killed, so no disturbed time can be recorded
            if time.monotonic() - since > LONGEST_PAUSE_SECONDS:
                self._end(worker, f"it hung while timing, and was killed after {LONGEST_PAUSE_SECONDS} s")
                break
            worker.connection.poll(TICK_SECONDS)
        for other in others:
            other.signal(signal.SIGCONT)
            other.started += time.monotonic() - since

    def _end(self, worker: Worker, error: str) -> None:
        job, (status, note) = worker.job, verdict(worker.rows, error)
        faults = [row.note for row in worker.rows if row.failed] + [error] * bool(error)
        if faults:
            print(f"===== {job.key}", *faults, worker.output(), sep="\n", file=self.log, flush=True)
        self.busy.remove(worker)
        # Any failure, a peer's too, may have left the CUDA context unusable.
        if faults or job.own_process is not None:
            worker.kill()
        else:
            self.idle.append(worker)
        if any(map(_OUT_OF_MEMORY.search, faults)) and self.backlog.retry_with_more_memory(job):
            status, note = NOT_RUN, "it ran out of memory beside other jobs"
        self.ledger.record(job, worker.rows, status, note, time.monotonic() - worker.started)
        print(f"{status.upper() if status == FAILED else status:8}{job.key}{f': {note}' * (status != OK)}", flush=True)
