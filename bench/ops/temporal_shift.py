"""Temporal shift, against slices and concatenations, eager and compiled. Labels are B×T×C×H×W."""

from collections.abc import Iterator
from math import prod

from fastfusion import ops, reference
from fastfusion.bench.harness.mode import GRAPHED, Mode, by
from fastfusion.bench.harness.problem import Problem, eager_and_compiled
from fastfusion.bench.harness.sizes import Sizes


def at(shape: tuple[int, ...], channels_last: bool, mode: Mode = GRAPHED) -> Problem:
    return Problem(
        mode.label(by(*shape) + ", contiguous" * (not channels_last)),
        lambda: [mode.feature_map(shape, channels_last)],
        eager_and_compiled(ops.temporal_shift, reference.temporal_shift),
        reference.temporal_shift,
        mode,
        mode.floor_bytes(prod(shape), 2, 2),
    )


def problems() -> Iterator[Problem]:
    yield at((8, 8, 256, 56, 56), channels_last=True)
    yield at((8, 8, 1024, 14, 14), channels_last=False)


def random_problem(sizes: Sizes, mode: Mode) -> Problem:
    clip = (sizes.choice((4, 8, 16)), sizes.of("width", 16), *sizes.image())
    return at((sizes.batch(*clip), *clip), sizes.random() < 0.5, mode)
