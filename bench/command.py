"""Runs the benchmarks that `fastfusion bench` names, and saves their rows as they come."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fastfusion.bench import catalogue
from fastfusion.bench.harness import compiling, machine
from fastfusion.bench.harness.results import NOT_RUN, OURS, Row, read_csv, write_csv
from fastfusion.bench.harness.sources import is_stale, stamped
from fastfusion.errors import InputError
from fastfusion.files import writing
from fastfusion.runtime.hardware import tuned_convolutions


def _continued(path: Path) -> list[Row]:
    """One file may hold a CPU's rows for several numbers of threads."""
    rows, here = read_csv(path), machine.describe()
    for row in rows:
        if machine.without_threads(row.machine) != machine.without_threads(here):
            raise InputError(f"{path}: cannot be continued (it was measured on {row.machine}, and this is {here})")
    return rows


class Run:
    """Refuses bad names, shapes and files before anything is measured. `settings` go to the benchmarks."""

    def __init__(self, names: Sequence[str], out: Path | None, resume: bool, **settings: Any) -> None:
        self.out, self.machine = out, machine.describe()
        self._kept = _continued(out) if out and resume and out.exists() else []
        self._benchmarks = [
            catalogue.find(name, done=self._done(name, settings["peers"]), **settings)
            for name in catalogue.expand(names)
        ]
        if out and (out.is_dir() or not out.parent.is_dir()):
            raise InputError(f"{out}: --out must name a file in a folder that exists")

    @property
    def rows(self) -> list[Row]:
        """Those of this machine and these benchmarks, the resumed ones included."""
        names = {benchmark.name for benchmark in self._benchmarks}
        return [row for row in self._kept if row.machine == self.machine and row.benchmark in names]

    def _done(self, name: str, peers: bool) -> set[str]:
        """The problems whose rows are current, and lack no peer that can run now."""
        rows = [row for row in self._kept if (row.machine, row.benchmark) == (self.machine, name)]
        done = {row.problem for row in rows if row.contender == OURS and not row.failed and not is_stale(row)}
        if not peers:
            return done
        lacking = {row.problem for row in rows if row.status == NOT_RUN and not compiling.obstacle(row.contender)}
        return done & {row.problem for row in rows if not row.is_ours} - lacking

    def measure(self) -> Iterator[Row]:
        """The new rows. A problem's first one replaces all its earlier ones, which were not timed in turn with it."""
        renewed = set()
        for benchmark in self._benchmarks:
            with tuned_convolutions():  # the peers' best setting
                for row in benchmark.measure():
                    row = stamped(row, self.machine, benchmark.covers)
                    if (key := _problem(row)) not in renewed:
                        renewed.add(key)
                        self._kept = [old for old in self._kept if _problem(old) != key]
                    self._kept = [*(old for old in self._kept if _entry(old) != _entry(row)), row]
                    if self.out:  # after every row, so that an interrupted run keeps what it measured
                        with writing(self.out):
                            write_csv(self._kept, self.out)
                    yield row


def _problem(row: Row) -> tuple[str, ...]:
    return row.machine, row.benchmark, row.problem, row.job


def _entry(row: Row) -> tuple[str, ...]:
    return *_problem(row), row.contender
