"""Batch norm, residual and activation in one pass."""

from typing import Any

import torch
from torch import Tensor

from fastfusion.backend import runs_fused
from fastfusion.ops._checks import check_tensor
from fastfusion.ops._library import define, differentiable
from fastfusion.reference.batch_norm_act import batch_norm_act as plain_batch_norm_act
from fastfusion.reference.batch_norm_act import bias_act as plain_bias_act
from fastfusion.shapes import channels_last, empty_like_dense, empty_signs, in_format

# An operator that mutates cannot have a backward pass, so the statistics are their own operator, and
# `normalise` differentiates through them when `count` says that they came from x.
_statistics = define(
    "batch_statistics(Tensor x, Tensor? sample_weight, Tensor? input_bias, Tensor(a!)? running_mean,"
    " Tensor(b!)? running_var, float momentum) -> (Tensor, Tensor, Tensor)",
    "batch_norm:statistics",
    lambda x, *_: tuple(x.new_empty(size, dtype=torch.float32) for size in (x.shape[1], x.shape[1], 1)),
)
_normalise = define(
    "normalise(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? input_bias, Tensor? mean, Tensor? var,"
    " Tensor? count, Tensor? sample_weight, float eps, float negative_slope) -> (Tensor, Tensor)",
    "batch_norm:forward",
    lambda x, *rest: (empty_like_dense(x), empty_signs(x, rest[-1])),
)
_normalise_backward = define(
    "normalise_backward(Tensor dy, Tensor x, Tensor signs, Tensor? weight, Tensor? input_bias, Tensor? mean,"
    " Tensor? var, Tensor? count, Tensor? sample_weight, float eps, float negative_slope, bool for_residual)"
    " -> (Tensor, Tensor, Tensor)",
    "batch_norm:backward",
    lambda dy, x, *rest: (
        empty_like_dense(x),
        empty_like_dense(x) if rest[-1] else x.new_empty(0),
        x.new_empty((3, x.shape[1]), dtype=torch.float32),
    ),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, _, weight, _, *statistics, ctx.eps, ctx.negative_slope = inputs
    ctx.channels_last = channels_last(x)
    ctx.save_for_backward(x, output[1], weight, *statistics)


def _gradients(ctx: Any, dy: Tensor, _: None) -> tuple[Tensor | None, ...]:
    wanted, (x, *saved) = ctx.needs_input_grad, ctx.saved_tensors
    x = in_format(x, ctx.channels_last)
    dx, dresidual, per_channel = _normalise_backward(dy, x, *saved, ctx.eps, ctx.negative_slope, wanted[1])
    gradients = (dx, dresidual, *per_channel.unbind())
    return *(gradient if needed else None for gradient, needed in zip(gradients, wanted, strict=False)), *[None] * 6


_fused = differentiable(_normalise, _save, _gradients)


def _check(x: Tensor, residual: Tensor | None, **per_channel: Tensor | None) -> str | None:
    """Raises on bad arguments, and returns the kernels' limit if x is past it."""
    check_tensor("x", x, ["B", "C", *["*"] * (getattr(x, "ndim", 0) - 2)])
    if x.shape[1] == 0:
        raise ValueError("x must have at least one channel")
    if residual is not None:
        check_tensor("residual", residual, x.shape, like=x)
    for name, values in per_channel.items():
        if values is not None:
            check_tensor(name, values, x.shape[1:2], like=x)
    return "a channel has more than 2^30 values" if x.numel() // x.shape[1] > 2**30 else None


def batch_norm_act(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    *,
    training: bool,
    momentum: float = 0.1,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    negative_slope: float = 1.0,
    input_bias: Tensor | None = None,
    sample_weight: Tensor | None = None,
) -> Tensor:
    """leaky_relu(batch_norm(x + input_bias) + residual, negative_slope) on x[B,C,...], in x's dtype.

    The first eight arguments are those of `torch.nn.functional.batch_norm`: training uses the batch's statistics and
    updates the running ones in place. A slope of 1 is no activation, and 0 is ReLU.

    `input_bias` [C] is the bias of the layer that made x, which then needs no pass of its own. In training it only
    enters the running mean, and its gradient is zeros.

    `sample_weight` [B], at least 0, counts each sample that many times in the statistics, and gets no gradient.
    A sample of weight 0 is absent: it may hold anything, and its outputs and gradients are zero. A batch with no
    sample present leaves the running statistics alone.
    """
    statistics = {"running_mean": running_mean, "running_var": running_var}
    limit = _check(x, residual, weight=weight, bias=bias, input_bias=input_bias, **statistics)
    if weight is None or bias is None:
        raise TypeError("weight and bias must be tensors")
    if not isinstance(momentum, int | float) or not 0 <= momentum <= 1:
        raise ValueError(f"momentum must be a number from 0 to 1, not {momentum!r}")
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError("running_mean and running_var go together, and are needed outside training")
    if sample_weight is not None:
        check_tensor("sample_weight", sample_weight, x.shape[:1], like=x)
    elif training and x.numel() == x.shape[1]:
        raise ValueError(f"x must have more than one value per channel in training, but its shape is {list(x.shape)}")

    if not runs_fused("batch_norm_act", x, limit):
        return plain_batch_norm_act(
            x,
            running_mean,
            running_var,
            weight,
            bias,
            training=training,
            momentum=momentum,
            eps=eps,
            residual=residual,
            negative_slope=negative_slope,
            input_bias=input_bias,
            sample_weight=sample_weight,
        )
    mean, var, count = running_mean, running_var, None
    if training:
        with torch.no_grad():
            mean, var, count = _statistics(x, sample_weight, input_bias, running_mean, running_var, momentum)
    return _fused(x, residual, weight, bias, input_bias, mean, var, count, sample_weight, eps, negative_slope)[0]


def bias_act(x: Tensor, bias: Tensor | None, *, residual: Tensor | None = None, negative_slope: float = 1.0) -> Tensor:
    """leaky_relu(x + bias + residual, negative_slope) on x[B,C,...]: what is left once a batch norm is folded away."""
    if not runs_fused("bias_act", x, _check(x, residual, bias=bias)):
        return plain_bias_act(x, bias, residual=residual, negative_slope=negative_slope)
    return _fused(x, residual, None, bias, None, None, None, None, None, 0.0, negative_slope)[0]
