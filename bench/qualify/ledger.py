"""The rows of one GPU, saved after every change. Beside its own rows, each job has one that says how it ended."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from fastfusion.bench.harness.results import FAILED, NOT_RUN, OK, Row, write_csv
from fastfusion.bench.harness.sources import digest, stamped
from fastfusion.bench.qualify.jobs import Job

JOB = "job"
"""The contender of such a row. Its benchmark is the stage, and its value the seconds that the job took."""


def endings(rows: Iterable[Row], stage: str) -> list[Row]:
    return [row for row in rows if (row.benchmark, row.contender) == (stage, JOB)]


def verdict(rows: Sequence[Row], error: str) -> tuple[str, str]:
    """A job's status and its cause. A peer's failure is a finding, and does not fail the job."""
    faults = [f"{row.problem}: {row.note}" for row in rows if row.is_ours and row.failed]
    if error or faults:
        return FAILED, error or faults[0]
    if all(row.status == NOT_RUN for row in rows):
        return NOT_RUN, rows[0].note if rows else "it measured nothing"
    return OK, ""


class Ledger:
    def __init__(self, path: Path, machine: str, rows: Iterable[Row] = ()) -> None:
        self.path, self.machine, self.rows = path, machine, list(rows)

    def _stamp(self, job: Job, rows: Iterable[Row]) -> list[Row]:
        return [stamped(replace(row, job=job.key), self.machine, job.covers) for row in rows]

    def _ending(self, job: Job, status: str, note: str, seconds: float | None = None) -> Row:
        return Row(job.stage, job.name, JOB, seconds, "s", note=note, status=status)

    def plan(self, jobs: Sequence[Job], whole_stages: Iterable[str]) -> list[Job]:
        """The jobs that have not passed on this machine with the present code. Those that failed before come last.

        In `whole_stages`, rows of any job that no longer exists are dropped.
        """
        keys, stages = {job.key for job in jobs}, set(whole_stages)
        self.rows = [row for row in self.rows if row.job in keys or row.job.partition(":")[0] not in stages]
        ended, statuses = {row.job: row for row in self.rows if row.contender == JOB}, {}
        for job in jobs:
            if (row := ended.get(job.key)) is None:
                self.rows += self._stamp(job, [*job.awaited, self._ending(job, NOT_RUN, "not reached")])
            elif (row.machine, row.digest) == (self.machine, digest(job.covers)):
                statuses[job.key] = row.status
        self.save()
        return sorted((job for job in jobs if statuses.get(job.key) != OK), key=lambda j: statuses.get(j.key) == FAILED)

    def record(self, job: Job, rows: Sequence[Row], status: str, note: str, seconds: float | None = None) -> None:
        """Replaces the job's rows. Earlier figures stay until there are new ones, also those that no job wrote."""
        measured = {(row.benchmark, row.problem) for row in rows}

        def is_replaced(old: Row) -> bool:
            if old.job == job.key:
                return bool(rows) or old.contender == JOB
            return not old.job and (old.benchmark, old.problem) in measured

        new = self._stamp(job, [*rows, self._ending(job, status, note, seconds)])
        self.rows = [row for row in self.rows if not is_replaced(row)] + new
        self.save()

    def save(self) -> None:
        write_csv(sorted(self.rows, key=lambda row: row.job), self.path)
