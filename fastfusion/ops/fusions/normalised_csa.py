"""CSA followed by a batch norm, whose input gradient CSA's first backward kernel computes as it needs it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastfusion.ops._dispatch import Fusion
from fastfusion.ops._library import first_order
from fastfusion.ops.batch_norm_act import Norm, check_norm, kernel_inputs
from fastfusion.ops.batch_norm_act import backward as norm_backward
from fastfusion.ops.csa import backward as csa_backward
from fastfusion.ops.csa import check_csa, csa
from fastfusion.ops.csa import forward as csa_forward
from fastfusion.ops.fusions.normalise_twice import forward_twice, normalise_twice


def _check(x: Tensor, weights: Sequence[Tensor], eps: float, residual: Tensor | None, norm: Norm) -> str | None:
    return check_csa(x, [], *weights, eps=eps) or check_norm(x, residual, norm)


def _in_turn(x: Tensor, weights: Sequence[Tensor], eps: float, residual: Tensor | None, norm: Norm) -> Any:
    return normalise_twice(csa(x, *weights, eps=eps), residual, norm)


def _fused(x: Tensor, weights: Sequence[Tensor], eps: float, residual: Tensor | None, norm: Norm) -> Any:
    return _call(x, residual, norm.weight, norm.bias, *weights, eps, norm)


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
    return dx, g, *per_channel.unbind()[:2], *dweights


_call = first_order("normalised_csa", _forward, _gradients)
normalised_csa = Fusion("normalised_csa", _check, _in_turn, fused=_fused)
"""`_in_turn`, for a norm without an input bias."""
