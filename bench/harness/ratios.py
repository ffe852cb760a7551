"""Our times as ratios to the fastest peer's."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from fastfusion.bench.harness.results import OK, OURS, Row
from fastfusion.bench.harness.sources import is_stale

_OVERHEADS = ("data", "epoch_rate", "video_feed")  # timed against a bare step, which is no peer


class Pair(NamedTuple):
    """Two times that were taken in turn."""

    ours: Row
    other: Row

    @property
    def speedup(self) -> float:
        assert self.ours.value and self.other.value
        return self.other.value / self.ours.value


def pairs(rows: Iterable[Row]) -> list[Pair]:
    """Ours with each other contender of the same problem and job."""
    groups = defaultdict(list)
    for row in rows:
        if row.unit in ("µs", "ms") and row.value:
            groups[row.machine, row.job, row.benchmark, row.problem].append(row)
    return [
        Pair(ours, other)
        for group in groups.values()
        for ours in group
        if ours.contender == OURS
        for other in group
        if other is not ours
    ]


def against_fastest_peer(rows: Iterable[Row]) -> list[Pair]:
    """One pair for each problem. Current rows come before stale ones, and a wrong peer counts only if none is right."""
    problems = defaultdict(list)
    for pair in pairs(rows):
        if not pair.other.is_ours and pair.ours.benchmark not in _OVERHEADS:
            problems[pair.ours.benchmark, pair.ours.problem].append(pair)
    return [
        min(found, key=lambda pair: (is_stale(pair.ours), pair.other.status != OK, pair.ours.machine, pair.speedup))
        for found in problems.values()
    ]
