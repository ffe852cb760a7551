"""CSA and MAG. Nothing but x and the weights is saved for the backward pass."""

from typing import Any

import torch
from torch import Tensor

from fastfusion.ops._library import define, differentiable
from fastfusion.ops.cpu._native import floats, in_huge_pages, run
from fastfusion.shapes import dense, empty_like_dense

_ARGUMENTS = "Tensor x, int[] parts, float eps, " + ", ".join(f"Tensor weight{index}" for index in range(6))


def csa(x: Tensor, parts: list[int], *weights: Tensor, eps: float) -> Tensor:
    """A plain CSA has no `parts`."""
    return _call(x, parts, eps, *weights)


def _problem(x: Tensor, parts: list[int], eps: float, *weights: Tensor) -> tuple[Any, ...]:
    return dense(x), parts or [x.shape[3]], weights[-1].shape[-1], eps, *map(floats, weights)


def _launch_forward(x: Tensor, *rest: Any) -> Tensor:
    in_huge_pages(y := empty_like_dense(x))
    run("csa_forward", *_problem(x, *rest), y)
    return y


def _gradient_buffers(dy: Tensor, x: Tensor, parts: list[int], eps: float, *weights: Tensor) -> tuple[Tensor, Tensor]:
    rows = len(parts) or 1
    return empty_like_dense(x), x.new_empty((rows, sum(w.numel() for w in weights) // rows), dtype=torch.float32)


def _launch_backward(dy: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    buffers = _gradient_buffers(dy, *inputs)
    in_huge_pages(*buffers)
    run("csa_backward", *_problem(*inputs), dense(dy), *buffers)
    return buffers


_forward = define(f"cpu_csa({_ARGUMENTS}) -> Tensor", _launch_forward, lambda x, *_: empty_like_dense(x))
_backward = define(
    f"cpu_csa_backward(Tensor dy, {_ARGUMENTS}) -> (Tensor, Tensor)", _launch_backward, _gradient_buffers
)


def _save(ctx: Any, inputs: tuple[Any, ...], _: Tensor) -> None:
    x, ctx.parts, ctx.eps, *weights = inputs
    ctx.save_for_backward(x, *weights)


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, *weights = ctx.saved_tensors
    dx, rows = _backward(dy, x, ctx.parts, ctx.eps, *weights)
    pieces = rows.split([weight.numel() // len(rows) for weight in weights], 1)
    return dx, None, None, *(piece.reshape(weight.shape) for piece, weight in zip(pieces, weights, strict=True))


_call = differentiable(_forward, _save, _gradients)
