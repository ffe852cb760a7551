"""The table that benchmarks write."""

import csv
import io
from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from fastfusion.errors import InputError
from fastfusion.files import write_atomically

OURS, SWEEP = "fastfusion", "sweep"


@dataclass(frozen=True)
class Row:
    """One contender's result on one problem. Ours is called `OURS`; a failed contender has no value, and a note."""

    benchmark: str
    problem: str
    contender: str
    value: float | None
    unit: str = "µs"
    peak_mib: float | None = None
    floor_us: float | None = None
    """The unavoidable bytes at this GPU's measured copy rate."""
    note: str = ""


_COLUMNS = [*(field.name for field in fields(Row)), "machine"]


def write_csv(rows: Iterable[Row], path: Path, machine: str) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for row in rows:
        writer.writerow([*(f"{v:.6g}" if isinstance(v, float) else v for v in astuple(row)), machine])
    write_atomically(path, text.getvalue())


def read_csv(path: Path, machine: str) -> list[Row]:
    """The rows that `write_csv` wrote on this machine."""
    rows = []
    try:
        header, *lines = filter(None, csv.reader(io.StringIO(path.read_text(encoding="utf-8-sig"))))
        if header != _COLUMNS:
            raise ValueError("its header differs")
        for benchmark, problem, contender, value, unit, peak, floor, note, measured_on in lines:
            if measured_on != machine:
                raise ValueError(f"it was measured on {measured_on}, and this is {machine}")
            result, peak_mib, floor_us = (float(cell) if cell else None for cell in (value, peak, floor))
            rows.append(Row(benchmark, problem, contender, result, unit, peak_mib, floor_us, note))
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(f"{path}: cannot be continued ({error})") from error
    return rows


def markdown(rows: list[Row]) -> str:
    """A line for each row. A peer's ratio is its time over ours on the same problem."""
    ours = {
        (row.benchmark, row.problem): row.value for row in rows if row.contender == OURS and row.unit in ("µs", "ms")
    }
    lines = [
        "| Benchmark | Problem | Contender | Result | × ours | Peak MiB | Share of floor | Note |",
        "| --- " * 8 + "|",
    ]
    for row in rows:
        own = ours.get((row.benchmark, row.problem))
        result = "" if row.value is None else f"{row.value:,.{0 if row.value >= 1000 else 2}f} {row.unit}"
        ratio = f"{row.value / own:.2f}" if row.value and own else ""
        memory = "" if row.peak_mib is None else f"{row.peak_mib:,.0f}"
        share = f"{row.floor_us / row.value:.0%}" if row.floor_us and row.value else ""
        lines.append(
            f"| {' | '.join((row.benchmark, row.problem, row.contender, result, ratio, memory, share, row.note))} |"
        )
    return "\n".join(lines)
