"""The process that runs jobs, one after another, and the handle by which the runner controls it."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from fastfusion.bench.harness import turns
from fastfusion.bench.harness.results import ROOT, Row, reason
from fastfusion.bench.qualify.jobs import Job

# A worker sends (kind, content): a row, a request to pause or resume the others, or a job's end with its error if any.
ROW, PAUSE, RESUME, END = "row", "pause", "resume", "end"
MOST_OUTPUT = 50_000


class Worker:
    """It leads a process group, so that its compilers and other children are paused and killed with it."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def start(self, job: Job) -> None:
        self.job, self.started, self.rows = job, time.monotonic(), list[Row]()
        self._output.truncate(0)
        self.send(job.work)

    def send(self, message: object) -> None:
        with suppress(OSError):  # it has died, which `receive` reports
            self.connection.send(message)

    def receive(self) -> tuple[str | None, Any]:
        """The next message, whose kind is None if there is none. A death reads as the end of the job."""
        status = self._process.poll()  # first, so that all it sent before dying is read
        with suppress(EOFError, OSError):
            if self.connection.poll():
                return self.connection.recv()
        if status is None:
            return None, None
        return END, f"its process crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"

    def output(self) -> str:
        """The end of what the job has printed."""
        size = os.fstat(self._output.fileno()).st_size
        return os.pread(self._output.fileno(), MOST_OUTPUT, max(size - MOST_OUTPUT, 0)).decode(errors="replace")

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # the driver can hold on to a process whose kernel hangs
            self._process.wait(0.2)
        self.connection.close()
        self._output.close()


def _die_with(runner: int) -> None:
    while os.getppid() == runner:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def _serve(connection: Connection) -> None:
    @contextmanager
    def alone() -> Iterator[None]:
        connection.send((PAUSE, None))
        connection.recv()
        try:
            yield
        finally:
            connection.send((RESUME, None))

    turns.alone = alone
    while connection.poll(None):
        try:
            for row in connection.recv()():
                connection.send((ROW, row))
            connection.send((END, ""))
        except Exception as failure:
            traceback.print_exc()
            connection.send((END, reason(failure)))


if __name__ == "__main__":
    threading.Thread(target=_die_with, args=[int(sys.argv[2])], daemon=True).start()
    _serve(Connection(int(sys.argv[1])))
