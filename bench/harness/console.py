"""Rows as `fastfusion bench` prints them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fastfusion.bench.harness.ratios import against_fastest_peer, pairs
from fastfusion.bench.harness.results import OK, OURS, SWEEP, Row
from fastfusion.bench.harness.tables import figure, memory, share_of_floor, sweep_summary

_HEADER = ("", "Result", "× ours", "Peak MiB", "Floor", "")


def title(row: Row) -> str:
    return row.problem if row.problem.startswith(f"{row.benchmark} ") else f"{row.benchmark} {row.problem}"


def _remark(row: Row) -> str:
    return f"{row.status}: " * (row.status != OK) + row.note


def _aligned(lines: Sequence[Sequence[str]], alignments: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(line, alignments, widths, strict=True))
        yield "  ".join(cells).rstrip()


def every_row(rows: Sequence[Row]) -> Iterator[str]:
    """A table for each problem, in which a peer's ratio is its time over ours. The sweep gets its summary instead."""
    ratios, problems = {pair.other: f"{pair.speedup:.2f}" for pair in pairs(rows)}, defaultdict(list)
    for row in rows:
        if row.benchmark != SWEEP:
            figures = (figure(row), ratios.get(row, ""), memory(row), share_of_floor(row))
            problems[title(row)].append((f"  {row.contender}", *figures, _remark(row)))
    for name, lines in problems.items():
        yield from ("", name, *_aligned([_HEADER, *lines], "<>>>><"))
    if summary := sweep_summary(rows):
        yield from ("", *summary.splitlines())


def one_line_each(rows: Sequence[Row]) -> Iterator[str]:
    fastest = {
        ours: f"{pair.speedup:.1f}× as fast as the fastest eager peer ({peer.contender}, {figure(peer)})"
        for pair in against_fastest_peer(rows)
        for ours, peer in [pair]
    }
    lines = [(title(row), figure(row), fastest.get(row) or _remark(row)) for row in rows if row.contender == OURS]
    return _aligned(lines, "<><")


def records(rows: Sequence[Row]) -> list[dict[str, Any]]:
    ratios = {pair.other: pair.speedup for pair in pairs(rows)}
    names = ("benchmark", "problem", "contender", "status", "value", "unit", "peak_mib", "floor_us", "note")
    return [{name: getattr(row, name) for name in names} | {"times_ours": ratios.get(row)} for row in rows]
