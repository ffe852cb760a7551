"""Batch norm with a residual and a leaky ReLU, against torch's, eager and compiled."""

from collections.abc import Callable, Iterator
from math import prod

import torch
from torch import Tensor

from bench.problem import Problem, compiled
from bench.results import OURS
from fastfusion import ops, reference


def _training(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(x: Tensor, residual: Tensor, *norm: Tensor) -> Tensor:
        return operator(x, *norm, training=True, residual=residual, negative_slope=0.1)

    return call


def _problem(shape: tuple[int, ...], channels_last: bool = True) -> Problem:
    def inputs() -> list[Tensor]:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        maps = (torch.randn(shape, device="cuda").to(torch.bfloat16, memory_format=layout) for _ in range(2))
        norm = torch.nn.BatchNorm2d(shape[1], device="cuda")
        return [*(x.requires_grad_() for x in maps), *list(norm.buffers())[:2], *norm.parameters()]

    plain = _training(reference.batch_norm_act)
    contenders = {OURS: _training(ops.batch_norm_act), "eager": plain, "compiled": compiled(plain)}
    label = f"{'×'.join(map(str, shape))}{'' if channels_last else ', contiguous'}"
    # The statistics force two reads of x forward, and two of x and dy backward.
    return Problem(label, inputs, contenders, plain, floor_bytes=10 * 2 * prod(shape))


def problems() -> Iterator[Problem]:
    yield _problem((64, 256, 20, 150))
    yield _problem((64, 64, 20, 150))
    yield _problem((32, 192, 56, 56), channels_last=False)
