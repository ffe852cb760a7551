"""The table that benchmarks write."""

import csv
import io
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from fastfusion.files import blaming, write_atomically

ROOT = Path(__file__).parents[3]
"""The folder that holds the package: a checkout, or site-packages."""
PUBLISHED = ROOT / "bench"
"""The docs show the rows of every CSV file in this folder."""
OURS, SWEEP = "fastfusion", "sweep"
OK, WRONG, FAILED, NOT_RUN = "ok", "wrong", "failed", "not run"


class WrongResultError(ValueError):
    """A contender ran, but did not compute the function."""


@dataclass(frozen=True)
class Row:
    """One contender's result on one problem. Ours is called `OURS`, and the names of its variants begin so."""

    benchmark: str
    problem: str
    contender: str
    value: float | None
    unit: str = "µs"
    peak_mib: float | None = None
    floor_us: float | None = None
    """The unavoidable bytes at this device's measured copy rate."""
    note: str = ""
    status: str = OK
    job: str = ""
    """Times are compared only within one job, whose contenders took turns in one process."""
    machine: str = ""
    covers: str = ""
    """The names from which `sources.digest` finds the code that was measured."""
    digest: str = ""

    @property
    def is_ours(self) -> bool:
        return self.contender.startswith(OURS)

    @property
    def failed(self) -> bool:
        return self.status in (WRONG, FAILED)


_COLUMNS = [field.name for field in fields(Row)]
_NUMBERS = ("value", "peak_mib", "floor_us")


def reason(failure: BaseException) -> str:
    return " ".join(str(failure).split())[:200] or type(failure).__name__


def failed(benchmark: str, problem: str, contender: str, failure: Exception) -> Row:
    status = WRONG if isinstance(failure, WrongResultError) else FAILED
    return Row(benchmark, problem, contender, None, note=reason(failure), status=status)


def not_run(benchmark: str, problem: str, contender: str, why: str) -> Row:
    return Row(benchmark, problem, contender, None, note=why, status=NOT_RUN)


def write_csv(rows: Iterable[Row], path: Path) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    writer.writerows([f"{v:.6g}" if isinstance(v, float) else v for v in vars(row).values()] for row in rows)
    write_atomically(path, text.getvalue())


def _row(cells: dict[str, Any]) -> Row:
    if missing := [name for name in _NUMBERS if name not in cells]:
        raise ValueError(f"its first line names no column {missing[0]!r}")
    if None in cells.values():
        raise ValueError("a line is cut short")
    numbers: dict[str, Any] = {name: float(cells[name]) if cells[name] else None for name in _NUMBERS}
    return Row(**cells | numbers)


def read_csv(path: Path) -> list[Row]:
    with blaming(path, ValueError, TypeError, csv.Error, what="not a table of results"):
        return list(map(_row, csv.DictReader(io.StringIO(path.read_text(encoding="utf-8-sig")))))
