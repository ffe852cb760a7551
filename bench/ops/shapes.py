"""The operators' benchmarks at a shape of the user's choice, and the shapes that they take on a CPU."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch

from fastfusion.bench.harness import machine
from fastfusion.bench.harness.mode import Mode, by
from fastfusion.bench.harness.problem import Problem, measure_problem
from fastfusion.bench.harness.results import OURS, Row, WrongResultError, failed
from fastfusion.bench.ops import (
    align_modalities,
    attention_options,
    axis_attention,
    batch_norm,
    beta_attention,
    csa,
    encoder,
    pooled_attention,
    temporal_shift,
)
from fastfusion.errors import InputError

Shape = tuple[int, ...]
FORMATS = (True, False)  # channels-last and contiguous
BYTES_FOR_EACH_ELEMENT = 100  # a plain peer, its gradients and the float32 check hold some 25 tensors between them


@dataclass(frozen=True)
class Operator:
    axes: str
    build: Callable[[Shape, Any, Mode], Problem]
    """From a shape and one of `variants`. It raises ValueError for a shape that does not fit."""
    on_gpu: Shape
    on_cpu: Sequence[tuple[Shape, Any]]
    variants: Sequence[Any] = (None,)
    elements: Callable[..., int] = lambda *shape: prod(shape)
    """Of the largest tensor that any contender makes."""


OPERATORS = {
    "csa": Operator(
        "B,C,H,W", csa.csa_at, (64, 256, 20, 150), [((8, 96, 14, 150), True), ((4, 128, 56, 56), False)], FORMATS
    ),
    "mag": Operator("B,C,S,L", csa.mag_at, (64, 64, 20, 150), [((8, 96, 10, 150), last) for last in FORMATS], FORMATS),
    "axis_attention": Operator(
        "B,N,T,H,D",
        axis_attention.at,
        (2048, 3, 8, 8, 64),
        [((200, 4, 12, 8, 32), axis) for axis in axis_attention.AXES],
        list(axis_attention.AXES),
        lambda b, n, t, h, d: b * n * t * h * max(d, n, t),
    ),
    "beta_attention": Operator(
        "B,H,L,D",
        beta_attention.at,
        (1280, 3, 150, 32),
        [((96, 4, 102, 32), None), ((1, 4, 2048, 64), None)],
        elements=lambda b, h, length, d: b * h * length * max(d, length * (length <= beta_attention.LONGEST_PLAIN)),
    ),
    "attention_options": Operator(
        "B,H,L,D",
        attention_options.option_at,
        (16, 8, 1024, 64),
        [((4, 8, 256, 64), option) for option in attention_options.OPTIONS],
        attention_options.OPTIONS,
        lambda b, h, length, d: b * h * length * max(d, length),
    ),
    "scaled_dot_product_attention": Operator(
        "B,H,L,D",
        attention_options.sdpa_at,
        (4096, 3, 49, 32),
        [((128, 3, 49, 32), call) for call in attention_options.CALLS]
        + [((8, 12, 197, 64), "plain"), ((2400, 8, 4, 32), "plain"), ((1, 4, 2048, 64), "plain")],
        attention_options.CALLS,
        lambda b, h, length, d: b * h * length * max(d, length),
    ),
    "batch_norm": Operator("B,C,H,W", batch_norm.at, (64, 256, 20, 150), [((8, 96, 14, 150), True)], FORMATS),
    "pooled_attention": Operator(
        "B,S,L,C",
        pooled_attention.at,
        (64, 20, 150, 64),
        [((16, 6, 150, 64), None)],
        elements=lambda b, s, length, c: b * length * max(s * c, pooled_attention.HEADS * length),
    ),
    "align_modalities": Operator("B,N,T,C", align_modalities.at, (2048, 3, 8, 512), [((200, 4, 12, 256), None)]),
    "temporal_shift": Operator(
        "B,T,C,H,W", temporal_shift.at, (8, 8, 256, 56, 56), [((1, 8, 256, 28, 28), True)], FORMATS
    ),
    "encoder": Operator(
        "B,N,T,C",
        encoder.at,
        (512, 3, 8, 512),
        [((32, 3, 8, 512), layer) for layer in encoder.LAYERS],
        encoder.LAYERS,
        lambda b, n, t, c: c * max(b * n * t, c),
    ),
}


def check(name: str, shape: Shape) -> None:
    """Refuses a shape that this benchmark cannot take."""
    if name not in OPERATORS:
        raise InputError(f"{name} takes no --shape; those that do are {', '.join(OPERATORS)}")
    operator = OPERATORS[name]
    if len(shape) != len(operator.on_gpu):
        example = ",".join(map(str, operator.on_cpu[0][0]))
        raise InputError(f"{name} takes --shape {operator.axes}, such as {example}, not {len(shape)} sizes")
    if operator.elements(*shape) * BYTES_FOR_EACH_ELEMENT > (memory := machine.memory_bytes()):
        raise InputError(f"{name} at {by(*shape)} and its peers would not fit in {memory / 2**30:.0f} GiB of memory")
    try:
        operator.build(shape, operator.variants[0], Mode())
    except ValueError as error:
        raise InputError(f"{name} cannot take the shape {by(*shape)}: {error}") from None


def measure(
    name: str,
    shape: Shape | None = None,
    dtype: torch.dtype | None = None,
    match: str = "",
    peers: bool = True,
    done: Container[str] = (),
    quick: bool = False,
) -> Iterator[Row]:
    operator, mode = OPERATORS[name], Mode(dtype or (torch.bfloat16 if machine.ON_GPU else torch.float32))
    cases = operator.on_cpu
    if shape or machine.ON_GPU:
        cases = [(shape or operator.on_gpu, variant) for variant in operator.variants]
    for case in cases[:1] if quick else cases:
        problem = (build := partial(operator.build, *case, mode))()
        if match in problem.label and problem.label not in done:
            try:
                yield from measure_problem(name, problem, peers, build)
            except WrongResultError as failure:
                yield failed(name, problem.label, OURS, failure)
            machine.release_memory()
