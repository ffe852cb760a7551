"""Small eager calls with and without the replay of their launches."""

from collections.abc import Iterator
from functools import partial
from unittest import mock

from fastfusion.backend import without
from fastfusion.bench.harness.problem import Problem, our_work
from fastfusion.bench.harness.results import NOT_RUN, OURS, Row
from fastfusion.bench.harness.timing import Work, wall_times
from fastfusion.bench.ops import sweep
from fastfusion.kernels.runtime.replay import Replay

UNREPLAYED = f"{OURS} without replay"


def _replays(work: Work) -> int:
    with mock.patch.object(Replay, "__call__", autospec=True, side_effect=Replay.__call__) as replay:
        work()
    return replay.call_count


def _switched(work: Work, *features: str) -> None:
    """Both sides enter the switch, so that its own cost favours neither."""
    with without(*features):  # type: ignore[arg-type]
        work()


def measure_call(name: str, problem: Problem) -> Iterator[Row]:
    work = our_work(problem)  # its check has recorded the launches
    works: dict[str, Work] = {OURS: partial(_switched, work), UNREPLAYED: partial(_switched, work, "replay")}
    counts, label = {side: _replays(call) for side, call in works.items()}, f"{name} {problem.label}"
    if counts[UNREPLAYED]:
        raise RuntimeError("turning replay off did not stop it")
    for side, time in wall_times(works, rounds=25).items():
        if counts[OURS]:
            yield Row("replay", label, side, time, note=f"{counts[side]} replays in a call")
        else:
            yield Row("replay", label, side, None, note="nothing in this call is replayed", status=NOT_RUN)


def measure(match: str = "") -> Iterator[Row]:
    for name, problem in sweep.listed_problems():
        if problem.mode.eager and match in f"{name} {problem.label}":
            yield from measure_call(name, problem)
