"""Every operator at random sizes, dtypes and ways of calling it, against the peers of its own benchmark."""

from collections.abc import Container, Iterator
from dataclasses import replace

import torch

from bench.harness.mode import Mode
from bench.harness.problem import Problem, failed, measure_problem
from bench.harness.results import OURS, SWEEP, Row
from bench.harness.sizes import Ranges, Sizes
from bench.ops import (
    align_modalities,
    axis_attention,
    batch_norm,
    beta_attention,
    csa,
    encoder,
    pooled_attention,
    temporal_shift,
)

NEEDS_GPU = True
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


def point(index: int, seed: int, ranges: Ranges = USUAL, device: str = "cuda") -> Problem:
    """The operators take turns. A point depends on no other, so a longer sweep begins with the shorter one."""
    sizes, name = Sizes(f"{seed} {index}", ranges), list(OPERATORS)[index % len(OPERATORS)]
    mode = Mode(sizes.choice(DTYPES), sizes.random() < 0.5, sizes.random() < 0.5, device)
    problem = OPERATORS[name](sizes, mode)
    label = problem.label.removeprefix(name).removeprefix(name.replace("_", " ")).lstrip()
    return replace(problem, label=f"{name} {label} (point {index})")


def measure(
    points: int = POINTS,
    seed: int = 0,
    match: str = "",
    peers: bool = True,
    timed: bool = True,
    done: Container[str] = (),
    ranges: Ranges = USUAL,
    device: str = "cuda",
) -> Iterator[Row]:
    """Skips the labels in `done`. A point at which ours fails gets a row that says so, and the sweep goes on."""
    for index in range(points):
        problem = point(index, seed, ranges, device)
        if match in problem.label and problem.label not in done:
            try:
                rows = measure_problem(SWEEP, problem, peers, timed)
            except Exception as failure:
                rows = [failed(SWEEP, problem.label, OURS, failure)]
            yield from rows
            torch.cuda.empty_cache()  # the next point's blocks have other sizes
