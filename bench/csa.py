"""CSA and MAG, against their formulas, eager and compiled. On a GPU, the collapsed form compiles to slower code."""

from collections.abc import Iterator
from functools import partial
from math import prod
from types import ModuleType

import torch
from torch import Tensor

from bench.problem import Function, Problem, compiled
from bench.results import OURS
from fastfusion import nn, ops, reference

NTU_PARTS = (5, 6, 6, 4, 4)


def _problem(name: str, shape: tuple[int, ...], channels_last: bool = True, eager: bool = False) -> Problem:
    def inputs() -> list[Tensor]:
        x = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
        module = nn.CSA(shape[1]) if name == "csa" else nn.MAG(shape[1], "ntu25")
        return [tensor.detach().cuda().requires_grad_() for tensor in (x, *module.weights())]

    def call(source: ModuleType, x: Tensor, *weights: Tensor) -> Tensor:
        return source.csa(x, *weights) if name == "csa" else source.mag(x, NTU_PARTS, *weights)

    literal = partial(call, reference)
    contenders: dict[str, Function] = {OURS: partial(call, ops), "eager": literal, "compiled": compiled(literal)}
    label = f"{name} {'×'.join(map(str, shape))}{'' if channels_last else ', contiguous'}{', eager calls' * eager}"
    return Problem(label, inputs, contenders, literal, floor_bytes=5 * 2 * prod(shape), eager=eager)


def problems() -> Iterator[Problem]:
    for name in ("csa", "mag"):
        yield from map(partial(_problem, name), [(64, 64, 20, 150), (64, 256, 20, 150)])
    yield _problem("csa", (32, 256, 80, 80))
    yield _problem("csa", (32, 256, 80, 80), channels_last=False)
    yield _problem("csa", (8, 96, 37, 53))
    yield _problem("csa", (2, 64, 14, 14), eager=True)
