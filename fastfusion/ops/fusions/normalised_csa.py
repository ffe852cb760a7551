"""CSA followed by a batch norm, whose input gradient CSA's first backward kernel computes as it needs it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastfusion.backend import runs_fused
from fastfusion.ops._dispatch import first_order, only_wanted, records_eagerly
from fastfusion.ops.batch_norm_act import Norm, check_norm, forward_twice, kernel_inputs, normalise_twice
from fastfusion.ops.batch_norm_act import backward as norm_backward
from fastfusion.ops.csa import backward as csa_backward
from fastfusion.ops.csa import check_csa, csa
from fastfusion.ops.csa import forward as csa_forward


def _forward(ctx: Any, x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    _norm_weight, _norm_bias, *weights, eps, norm = rest
    y, *buffers = csa_forward(x, [], eps, *weights)
    ctx.for_csa = 1 + len(weights) + len(buffers)
    return forward_twice(ctx, kernel_inputs(y, residual, norm), x, *weights, *buffers)


def _gradients(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    for_csa, for_norm = saved[: ctx.for_csa], saved[ctx.for_csa :]
    y, sample_weight = for_norm[0], for_norm[-1]
    _, g, per_channel = norm_backward(ctx, incoming, for_norm, for_x=False, for_g=True)
    dx, *dweights = csa_backward(g, [], ctx.channels_last, for_csa, y, per_channel, sample_weight)
    return only_wanted(ctx, dx, g, *per_channel.unbind()[:2], *dweights)


_fused = first_order("normalised_csa", _forward, _gradients)


def normalised_csa(
    x: Tensor, weights: Sequence[Tensor], eps: float, residual: Tensor | None, norm: Norm
) -> tuple[Tensor, Tensor]:
    """`normalise_twice(csa(x, *weights), residual, norm)`, for a norm without an input bias."""
    if records_eagerly() and runs_fused("csa", x, check_csa(x, [], weights) or check_norm(x, residual, norm)):
        return _fused(x, residual, norm.weight, norm.bias, *weights, eps, norm)
    return normalise_twice(csa(x, *weights, eps=eps), residual, norm)
