"""`linear_act` and `add_layer_norm`, against torch's own layers, eager and compiled."""

from collections.abc import Iterator
from functools import partial
from math import prod

import torch
from torch import Tensor
from torch.nn import functional as F

from fastfusion import ops, reference
from fastfusion.bench.harness.mode import GRAPHED, Mode, by
from fastfusion.bench.harness.problem import Problem, eager_and_compiled
from fastfusion.bench.harness.sizes import Sizes

LAYERS = ("linear_act", "add_layer_norm")


def _linear_act(shape: tuple[int, ...], outputs: int, gelu: bool, mode: Mode = GRAPHED) -> Problem:
    def inputs() -> list[Tensor]:
        # Training keeps float32 weights, as under autocast; inference casts them beforehand.
        layer = torch.nn.Linear(shape[-1], outputs, dtype=torch.float32 if mode.training else mode.dtype)
        return [mode.noise(*shape), *map(mode.leaf, layer.parameters())]

    plain = partial(reference.linear_act, gelu=gelu)
    contenders = eager_and_compiled(partial(ops.linear_act, gelu=gelu), plain)
    return Problem(
        mode.label(f"linear_act {by(*shape)} to {outputs}{', GELU' * gelu}"), inputs, contenders, plain, mode
    )


def _plain_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The reference scales and shifts in passes of their own, for its stacks."""
    total = residual + x
    return F.layer_norm(total, x.shape[-1:], weight, bias), total


def _add_layer_norm(shape: tuple[int, ...], mode: Mode = GRAPHED) -> Problem:
    def inputs() -> list[Tensor]:
        return [mode.noise(*sizes) for sizes in (shape, shape, shape[-1:], shape[-1:])]

    contenders, floor = eager_and_compiled(ops.add_layer_norm, _plain_norm), mode.floor_bytes(prod(shape), 4, 4)
    return Problem(mode.label(f"add_layer_norm {by(*shape)}"), inputs, contenders, _plain_norm, mode, floor)


def at(shape: tuple[int, ...], layer: str, mode: Mode) -> Problem:
    if shape[-1] < 3:
        raise ValueError("C must be at least 3, or a layer norm has no gradient to check")
    return _linear_act(shape, shape[-1], True, mode) if layer == "linear_act" else _add_layer_norm(shape, mode)


def problems() -> Iterator[Problem]:
    for shape in [(8, 3, 8, 512), (512, 3, 8, 512)]:
        yield _linear_act(shape, 512, gelu=True)
        yield _add_layer_norm(shape)


def random_linear_act(sizes: Sizes, mode: Mode) -> Problem:
    shape = sizes.tokens()
    return _linear_act(shape, shape[-1] * sizes.randint(1, 4), sizes.random() < 0.5, mode)


def random_add_layer_norm(sizes: Sizes, mode: Mode) -> Problem:
    return _add_layer_norm(sizes.tokens(), mode)
