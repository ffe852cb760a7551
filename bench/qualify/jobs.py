"""A job is the unit that is scheduled, recorded and resumed. A stage is a list of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from fastfusion.bench.harness.results import Row


@dataclass(frozen=True)
class Job:
    stage: str
    name: str
    work: Callable[[], Iterable[Row]]
    """It is pickled, so a `partial` of a module's function."""
    covers: str
    """Dotted names of the code that it measures."""
    gib: float = 1
    """The GPU memory to set aside. `math.inf` gives it the machine to itself."""
    seconds: float = 600
    """After which it counts as hung."""
    own_process: Mapping[str, str] | None = None
    """If given, it runs in a process that serves no other job, with these variables."""
    awaited: tuple[Row, ...] = ()
    """Rows that stand in for its own until it has run."""

    @property
    def key(self) -> str:
        return f"{self.stage}: {self.name}"


@dataclass(frozen=True)
class Stage:
    name: str
    purpose: str
    jobs: Callable[[bool], Iterable[Job]]
    """Lists them, at toy size if its argument is true."""
    head_start: float = 0
    """The share of the processes that it gets while earlier stages still have jobs waiting."""


class Backlog:
    """Chooses the next job: the first of the earliest stage that fits into the GPU's free memory."""

    def __init__(self, stages: Sequence[Stage], jobs: Iterable[Job], processes: int, gib: float) -> None:
        self.stages, self.waiting, self.processes, self.gib = stages, list(jobs), processes, gib

    def take(self, running: Sequence[Job]) -> Job | None:
        if len(running) >= self.processes:
            return None
        busy, free = Counter(job.stage for job in running), self.gib - sum(job.gib for job in running)
        # A job that needs the whole GPU keeps every other process idle, so it waits for the end.
        sharing = [job for job in self.waiting if job.gib < self.gib]
        if not sharing:
            return self._start(self.waiting[0]) if self.waiting and not running else None
        early = [stage.name for stage in self.stages if busy[stage.name] < int(stage.head_start * self.processes)]
        # Later stages wait even if their jobs would fit, or they would keep taking the memory that comes free.
        earliest = next(stage.name for stage in self.stages if any(job.stage == stage.name for job in sharing))
        fitting = (job for stage in (*early, earliest) for job in sharing if job.stage == stage and job.gib <= free)
        return next(map(self._start, fitting), None)

    def _start(self, job: Job) -> Job:
        self.waiting.remove(job)
        return job

    def retry_with_more_memory(self, job: Job) -> bool:
        if job.gib < self.gib:
            self.waiting.insert(0, replace(job, gib=max(2 * job.gib, 8)))
        return job.gib < self.gib
