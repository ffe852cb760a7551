"""What `fastfusion tune` gains over the shipped launch settings, at the sweep's points."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from fastfusion.bench.harness.problem import Problem
from fastfusion.bench.harness.results import NOT_RUN, OURS, Row
from fastfusion.bench.harness.timing import Work, capture, device_samples
from fastfusion.bench.ops import sweep
from fastfusion.tuning import tune

TUNABLE = ("beta_attention", "csa", "pooled_attention", "axis_attention", "mag")


def _clock(works: Mapping[str, Work]) -> dict[str, list[float]]:
    return device_samples({name: capture(work) for name, work in works.items()})


def measure_point(problem: Problem) -> Iterator[Row]:
    """The tuner always times forward plus backward from a graph, whatever the point's own mode is."""
    with TemporaryDirectory() as folder:
        outcomes = tune(partial(problem.contenders[OURS], *problem.inputs()), Path(folder) / "table", clock=_clock)
    if not outcomes:
        yield Row("tuner", problem.label, OURS, None, note="this call has no setting to search", status=NOT_RUN)
        return
    if faults := [fault for outcome in outcomes for fault in outcome.refused if fault.startswith("the call:")]:
        raise RuntimeError(faults[0])  # nothing was searched, which must not read as a gain of zero
    best = max(outcomes, key=lambda outcome: outcome.speedup)
    note = "; ".join([str(best.changes or "the shipped settings stay"), *(f"refused {what}" for what in best.refused)])
    yield Row("tuner", problem.label, OURS, best.speedup, "×", note=note[:300])


def indices(points: int) -> list[int]:
    return [index for index in range(points) if sweep.operator_at(index) in TUNABLE]


def measure(points: int = sweep.POINTS, seed: int = 0, match: str = "") -> Iterator[Row]:
    for index in indices(points):
        if match in (problem := sweep.point(index, seed)).label:
            yield from measure_point(problem)
