"""Residual addition with layer norm."""

from typing import Any

import torch
from torch import Tensor

from fastfusion import reference
from fastfusion.ops._checks import autocast, check_positive, check_stack, check_tensor
from fastfusion.ops._dispatch import Operator
from fastfusion.ops._library import define, differentiable

MAX_CHANNELS = 8192


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, *, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """Add a block's output to the residual stream, and normalise the sum for the next block.

    Args:
        x: [...,C]. Under autocast it is cast like the input of a matrix product.
        residual: x's shape, in any floating dtype, so that the stream can stay float32.
        weight, bias: [C]; or [G,C] for a stack of G norms, of which norm g takes x[g].

    Returns:
        The layer norm of residual + x in x's dtype, and that sum in residual's dtype.
    """
    return _operator(autocast(x), residual, weight, bias, eps=eps)


def _check(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> str | None:
    check_stack(x, weight, ())
    check_tensor("bias", bias, weight.shape, like=x)
    check_tensor("residual", residual, x.shape, like=x)
    check_positive("eps", eps)
    if residual.dtype == torch.float64:
        return "residual is float64"
    return f"x has more than {MAX_CHANNELS} channels" if x.shape[-1] > MAX_CHANNELS else None


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, _, weight, _, ctx.eps = inputs
    ctx.save_for_backward(output[1], weight)


def _gradients(ctx: Any, d_normed: Tensor | None, d_total: Tensor | None) -> tuple[Any, ...]:
    if d_normed is None:
        return d_total, d_total
    dx, d_residual, d_affine = _backward(d_normed, d_total, *ctx.saved_tensors, ctx.eps)
    return dx, dx if d_residual.dtype == dx.dtype else d_residual, *d_affine.unbind()


_forward = define(
    "add_layer_norm(Tensor x, Tensor residual, Tensor weight, Tensor bias, float eps) -> (Tensor, Tensor)",
    "add_layer_norm:forward",
    lambda x, residual, weight, bias, eps: (x.new_empty(x.shape), residual.new_empty(x.shape)),
)
_backward = define(
    "add_layer_norm_backward(Tensor d_normed, Tensor? d_total, Tensor total, Tensor weight, float eps)"
    " -> (Tensor, Tensor, Tensor)",
    "add_layer_norm:backward",
    lambda d_normed, d_total, total, weight, eps: (
        d_normed.new_empty(total.shape),
        total.new_empty(total.shape if total.dtype != d_normed.dtype else 0),
        total.new_empty((2, *weight.shape), dtype=torch.float32),
    ),
)
_call = differentiable(_forward, _save, _gradients)
_operator = Operator(
    "add_layer_norm", _check, reference.add_layer_norm, fused=lambda *tensors, eps: _call(*tensors, eps)
)
