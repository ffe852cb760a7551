"""Every operator at random sizes, dtypes and ways of calling it, against the peers of its own benchmark."""

import traceback
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module

import torch

from fastfusion.bench.harness.machine import ON_GPU, release_memory
from fastfusion.bench.harness.mode import Mode
from fastfusion.bench.harness.problem import Problem, measure_problem
from fastfusion.bench.harness.results import OURS, SWEEP, Row, failed
from fastfusion.bench.harness.sizes import ON_A_CPU, Ranges, Sizes
from fastfusion.bench.ops import (
    align_modalities,
    axis_attention,
    batch_norm,
    beta_attention,
    csa,
    encoder,
    pooled_attention,
    temporal_shift,
)

OPERATORS = {
    "beta_attention": beta_attention.random_problem,
    "csa": csa.random_csa,
    "pooled_attention": pooled_attention.random_problem,
    "axis_attention": axis_attention.random_problem,
    "mag": csa.random_mag,
    "batch_norm_act": batch_norm.random_problem,
    "align_modalities": align_modalities.random_problem,
    "linear_act": encoder.random_linear_act,
    "add_layer_norm": encoder.random_add_layer_norm,
    "temporal_shift": temporal_shift.random_problem,
    "bias_act": batch_norm.random_bias_act,
    "contrastive_loss": align_modalities.random_loss,
}
POINTS = 10 * len(OPERATORS)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
USUAL = Ranges()
# On a CPU, the other operators and float16 run in plain PyTorch, and are their own eager peer.
NATIVE = (*list(OPERATORS)[:7], "bias_act")
CPU_POINTS, CPU_DTYPES = 4 * len(NATIVE), (torch.float32, torch.bfloat16)


def listed_problems() -> list[tuple[str, Problem]]:
    """The problems that the operators' own benchmarks list, each with its benchmark's name."""
    modules = dict.fromkeys(draw.__module__ for draw in OPERATORS.values())
    return [(module.rpartition(".")[2], problem) for module in modules for problem in import_module(module).problems()]


def operator_at(index: int) -> str:
    return list(OPERATORS)[index % len(OPERATORS)]


def _draw(name: str, index: int, sizes: Sizes, mode: Mode) -> Problem:
    problem = OPERATORS[name](sizes, mode)
    label = problem.label.removeprefix(name).removeprefix(name.replace("_", " ")).lstrip()
    return replace(problem, label=f"{name} {label} (point {index})")


def point(index: int, seed: int, ranges: Ranges = USUAL, dtypes: tuple[torch.dtype, ...] = DTYPES) -> Problem:
    """The operators take turns. A point depends on no other, so a longer sweep begins with the shorter one."""
    sizes = Sizes(f"{seed} {index}", ranges)
    mode = Mode(sizes.choice(dtypes), sizes.random() < 0.5, sizes.random() < 0.5)
    return _draw(operator_at(index), index, sizes, mode)


def cpu_point(index: int, seed: int, ranges: Ranges = ON_A_CPU) -> Problem:
    sizes = Sizes(f"{seed} {index}", ranges)
    return _draw(NATIVE[index % len(NATIVE)], index, sizes, Mode(sizes.choice(CPU_DTYPES), sizes.random() < 0.5))


def measure_point(problem: Problem, peers: bool = True, build: Callable[[], Problem] | None = None) -> list[Row]:
    """A point at which ours fails gets a row that says so, and the sweep goes on."""
    try:
        return measure_problem(SWEEP, problem, peers, build)
    except Exception as failure:
        traceback.print_exc()
        return [failed(SWEEP, problem.label, OURS, failure)]


def measure(
    points: int = POINTS if ON_GPU else CPU_POINTS,
    seed: int = 0,
    match: str = "",
    peers: bool = True,
    done: Container[str] = (),
) -> Iterator[Row]:
    for index in range(points):
        problem = (build := partial(point if ON_GPU else cpu_point, index, seed))()
        if match in problem.label and problem.label not in done:
            yield from measure_point(problem, peers, build)
            release_memory()  # the next point's blocks have other sizes
