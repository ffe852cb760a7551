"""The stages that time things. Each job calls a benchmark that `python -m bench NAME` can also run by itself."""

import gc
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from fastfusion import use_backend
from fastfusion.bench.harness import timing
from fastfusion.bench.harness.machine import HALF, ON_GPU, release_memory
from fastfusion.bench.harness.mode import Mode
from fastfusion.bench.harness.problem import Problem, measure_problem
from fastfusion.bench.harness.results import NOT_RUN, Row
from fastfusion.bench.harness.sizes import TOY, Sizes
from fastfusion.bench.models import maformer, ucfformer
from fastfusion.bench.ops import replay, sweep, temporal_shift, tuner
from fastfusion.bench.peers.maformer import FORMS
from fastfusion.bench.qualify.jobs import Job
from fastfusion.layouts import Layout
from fastfusion.runtime.hardware import tuned_convolutions

_STAR = Layout("star", parents=(0,) * 5, parts=((0,), (1,), (2,), (3,), (4,)), centre=(0,))
TOY_STEP = maformer.Size((1, 3, 6, 5, 1), widths=(16,), mag=False, layout=_STAR, groups=1)
# One thread would take many minutes over a model's hundreds of kernels.
_COMPILES_A_MODEL: dict[str, Any] = {"seconds": 1200, "own_process": {"TORCHINDUCTOR_COMPILE_THREADS": "4"}}


def _timed(measure: Callable[..., Iterable[Row]], *arguments: Any) -> Iterator[Row]:
    """Under "fused", a call that cannot take the kernels fails, and is never timed as ours."""
    timing.brief = not ON_GPU
    # Without a GPU this is a rehearsal. Peers are then traced as usual, but Inductor builds no C++ for them.
    tracing = nullcontext() if ON_GPU else torch.compiler.set_stance(force_backend="eager")
    with use_backend("fused"), tuned_convolutions(), tracing:
        yield from measure(*arguments)
    torch.compiler.reset()
    gc.collect()
    release_memory()


def _job(stage: str, name: str, covers: str, *call: Any, **options: Any) -> Job:
    return Job(stage, name, partial(_timed, *call), covers, **options)


def _against(stage: str, size: maformer.Size, peer: str) -> Job:
    # A compiled peer needs 18 GiB, but only for the last seconds of its minutes.
    options = {"gib": 10, **_COMPILES_A_MODEL} if "compiled" in peer else {"gib": 24 if FORMS[peer].half else 36}
    call, awaited = (maformer.measure_peer, size, peer), (Row("maformer", size.label, peer, None, status=NOT_RUN),)
    return _job(stage, f"{size.label}, {peer}", maformer.__name__, *call, awaited=awaited, **options)


def step_jobs(toy: bool) -> Iterator[Job]:
    size, peers = TOY_STEP if toy else maformer.FULL, [name for name, form in FORMS.items() if form.graphed]
    yield _job("step", f"{size.label}, ours", maformer.__name__, maformer.measure_ours, size, gib=9)
    yield from (_against("step", size, peer) for peer in (peers[1:2] if toy else peers))


def fusion_jobs(toy: bool) -> Iterator[Job]:
    from fastfusion.bench.models import fusions

    size = TOY_STEP if toy else maformer.FULL
    yield _job("fusions", size.label, fusions.__name__, fusions.measure, size, gib=16)


def _listed(toy: bool) -> list[tuple[str, Problem]]:
    if toy:
        modes = (Mode(HALF), Mode(HALF, eager=True))
        return [("temporal_shift", temporal_shift.random_problem(Sizes("", TOY), mode)) for mode in modes]
    return sweep.listed_problems()


def _on_listed(measure: Callable[[str, Problem], Iterable[Row]], toy: bool, index: int) -> Iterable[Row]:
    """A problem holds closures, which cannot be sent to a worker."""
    return measure(*_listed(toy)[index])


def replay_jobs(toy: bool) -> Iterator[Job]:
    for index, (name, problem) in enumerate(_listed(toy)):
        if problem.mode.eager:
            call = (_on_listed, replay.measure_call, toy, index)
            yield _job("replay", f"{name} {problem.label}", replay.__name__, *call, gib=0.25)


def operator_jobs(toy: bool) -> Iterator[Job]:
    """The operators take turns, so that a short run reaches each one's first problem."""
    listed = _listed(toy)
    names = [name for name, _ in listed]
    for index in sorted(range(len(listed)), key=lambda index: names[:index].count(names[index])):
        name, call = names[index], (_on_listed, measure_problem, toy, index)
        yield _job("operators", f"{name} {listed[index][1].label}", f"fastfusion.bench.ops.{name}", *call, gib=4)


def _point(toy: bool, index: int) -> Problem:
    return sweep.point(index, 0, TOY, (HALF,)) if toy else sweep.point(index, 0)


def _on_point(measure: Callable[[Problem], Iterable[Row]], toy: bool, index: int) -> Iterable[Row]:
    return measure(_point(toy, index))


def _point_job(stage: str, measure: Callable[..., Any], toy: bool, index: int, covers: str = "") -> Job:
    covers = f"{sweep.OPERATORS[sweep.operator_at(index)].__module__} {covers}".strip()
    return _job(stage, _point(toy, index).label, covers, _on_point, measure, toy, index, gib=2)


def sweep_jobs(toy: bool) -> Iterator[Job]:
    return (_point_job("sweep", sweep.measure_point, toy, index) for index in ([6] if toy else range(sweep.POINTS)))


def tuner_jobs(toy: bool) -> Iterator[Job]:
    for index in tuner.indices(1 if toy else sweep.POINTS):
        yield _point_job("tuner", tuner.measure_point, toy, index, "fastfusion.tuning.tune")


def model_jobs(toy: bool) -> Iterator[Job]:
    if toy:
        tiny = partial(ucfformer.head, 2, "sequential", 2, 16, 2, heads=1, layers=1)
        yield _job("models", "ucfformer", ucfformer.__name__, ucfformer.measure_setup, "toy", tiny, ON_GPU)
        return
    yield from (_against("models", maformer.WITHOUT_MAG, peer) for peer in list(FORMS)[:2])
    yield from (_against("models", maformer.FULL, name) for name, form in FORMS.items() if not form.graphed)
    for label, setup in ucfformer.SETUPS.items():
        call = (ucfformer.measure_setup, label, setup)
        yield _job("models", f"ucfformer {label}", ucfformer.__name__, *call, gib=8, **_COMPILES_A_MODEL)
    from fastfusion.bench.models import first_step, single_clip

    for label in single_clip.PROBLEMS:
        yield _job(
            "models", f"single_clip {label}", single_clip.__name__, single_clip.measure, label, **_COMPILES_A_MODEL
        )
    yield _job("models", "first_step", first_step.__name__, first_step.measure, gib=math.inf)
