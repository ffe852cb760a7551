"""Batch norm with a residual and a leaky ReLU, against torch's, eager and compiled."""

from collections.abc import Iterator
from functools import partial
from math import prod
from types import ModuleType

import torch
from torch import Tensor

from fastfusion import ops, reference
from fastfusion.bench.harness.mode import GRAPHED, Mode, by
from fastfusion.bench.harness.problem import Problem, eager_and_compiled
from fastfusion.bench.harness.sizes import Sizes


def at(shape: tuple[int, ...], channels_last: bool = True, mode: Mode = GRAPHED, folded: bool = False) -> Problem:
    """A `folded` norm has gone into the convolution before it, and leaves only its bias."""
    if prod(shape) == shape[1] and mode.training and not folded:
        raise ValueError("a channel needs more than one value")

    def inputs() -> list[Tensor]:
        norm = torch.nn.BatchNorm2d(shape[1], device=mode.device)
        per_channel = [*list(norm.buffers())[:2], *map(mode.leaf, norm.parameters())]
        return [*(mode.feature_map(shape, channels_last) for _ in range(2)), *per_channel[3 * folded :]]

    def call(source: ModuleType, x: Tensor, residual: Tensor, *per_channel: Tensor) -> Tensor:
        operator = source.bias_act if folded else partial(source.batch_norm_act, training=mode.training)
        return operator(x, *per_channel, residual=residual, negative_slope=0.1)

    plain = partial(call, reference)
    label = mode.label(by(*shape) + ", contiguous" * (not channels_last))
    # The statistics force two reads of x forward, and two of x and dy backward.
    floor = mode.floor_bytes(prod(shape), *((4, 6) if mode.training and not folded else (3, 2)))
    return Problem(label, inputs, eager_and_compiled(partial(call, ops), plain), plain, mode, floor)


def problems() -> Iterator[Problem]:
    yield at((64, 256, 20, 150))
    yield at((64, 64, 20, 150))
    yield at((32, 192, 56, 56), channels_last=False)


def random_problem(sizes: Sizes, mode: Mode) -> Problem:
    return at(*sizes.feature_map(8), mode)


def random_bias_act(sizes: Sizes, mode: Mode) -> Problem:
    return at(*sizes.feature_map(8), mode, folded=True)
