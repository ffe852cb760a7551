"""MAFormer's training step with and without the fusions across operators."""

from collections.abc import Iterator
from dataclasses import replace

from fastfusion.backend import without
from fastfusion.bench.harness.results import OURS, Row
from fastfusion.bench.models.maformer import FULL, Contender, Race, Size, timed
from fastfusion.kernels.runtime.launch import launches

UNFUSED = f"{OURS} without fusions"


def measure(size: Size = FULL) -> Iterator[Row]:
    race, contenders, counts = Race(size, "fusions"), [], []
    for name, features in ((OURS, ()), (UNFUSED, ("fusions",))):
        with without(*features):
            before = launches.copy()
            step, row = race.ours(name)
            counts.append(launches - before)
        note = f"{counts[-1].total():,} kernel launches while warming up; {row.note}"
        contenders.append(Contender(without(*features)(step), replace(row, note=note)))
    if counts[0] == counts[1]:
        raise RuntimeError("turning the fusions off changed no launch")
    yield from timed(*contenders, rounds=30)
