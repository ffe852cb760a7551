"""Pooled attention with its projection, so that all the gradients of their input meet in the two products."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from fastfusion.backend import runs_fused
from fastfusion.ops._checks import autocast, check_tensor
from fastfusion.ops._dispatch import first_order, only_wanted, records_eagerly
from fastfusion.ops.pooled_attention import backward, forward, pooled_attention_packed, prepare

ROPE_BASE = 10000.0


def encoded(x: Tensor, encoding: Tensor | None) -> Tensor:
    return x if encoding is None else x + encoding.to(x.dtype)


def _forward(ctx: Any, weight: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    prior, alpha, betas, bias, *ctx.settings, encoding = rest
    values = x.contiguous()
    source = encoded(values, encoding)
    qk = F.linear(source, weight).unflatten(-1, bias.shape)
    y, map, scores, rotated = forward(qk, None, values, prior, alpha, betas, bias, *ctx.settings)
    ctx.save_for_backward(weight, source, map, values, scores, rotated, alpha, betas)
    aliases = x.view_as(x), x.view_as(x)
    if not ctx.needs_input_grad[1]:
        ctx.mark_non_differentiable(*aliases)
    return y, *aliases


def _gradients(ctx: Any, dy: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    addends = [gradient for gradient in others if gradient is not None]
    if dy is None:
        return only_wanted(ctx, None, sum(addends[1:], addends[0]))
    (weight, source, *saved), wanted = ctx.saved_tensors, ctx.needs_input_grad
    dqk, dx, *learned = backward(dy, None, saved, ctx.settings, wanted[5], addends)
    dqk = dqk.flatten(3).flatten(0, 2)
    if wanted[1]:
        dx.flatten(0, 2).addmm_(dqk, weight)
    return only_wanted(ctx, dqk.T @ source.flatten(0, 2) if wanted[0] else None, dx, *learned)


_fused = first_order("projected_attention", _forward, _gradients)


def projected_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    alpha: Tensor,
    prior: Tensor,
    beta: float | Tensor,
    rope: bool,
    activation: str,
    encoding: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`pooled_attention_packed` of x [B,S,L,C] under qk = (x + encoding)·weightᵀ + bias, then x for two more consumers.

    `weight` is [2·H·D,C], `bias` [2,H,D], and `encoding` [L,C] gets no gradient.
    """
    check_tensor("x", x, "BSLC")
    check_tensor("bias", bias, (2, "H", "D"), like=x)
    check_tensor("weight", weight, (bias.numel(), x.shape[3]), like=x)
    values = autocast(x)
    if records_eagerly() and values.dtype == x.dtype:
        shape_of_qk = x.new_empty(()).expand(*x.shape[:3], *bias.shape)
        inputs, limit = prepare(shape_of_qk, None, x, alpha, prior, beta, rope, ROPE_BASE, None, activation, bias)
        if runs_fused("pooled_attention", x, limit):
            return _fused(autocast(weight), *inputs[2:], encoding)
    qk = F.linear(encoded(x, encoding), weight).unflatten(-1, bias.shape)
    options: dict[str, Any] = {"beta": beta, "rope": rope, "rope_base": ROPE_BASE, "activation": activation}
    return pooled_attention_packed(qk, values, bias=bias, alpha=alpha, prior=prior, **options), x, x
