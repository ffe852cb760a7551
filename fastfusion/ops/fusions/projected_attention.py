"""Pooled attention with its projection, so that all the gradients of their input meet in the two products."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from fastfusion.ops._checks import autocast, check_tensor
from fastfusion.ops._dispatch import Fusion
from fastfusion.ops._library import first_order
from fastfusion.ops.pooled_attention import backward, check_map, forward, map_inputs, pooled_attention_packed


def projected_attention(
    x: Tensor, weight: Tensor, bias: Tensor, encoding: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """`pooled_attention_packed` of x [B,S,L,C] under qk = (x + encoding)·weightᵀ + bias, then x for two more consumers.

    `weight` is [2·H·D,C], `bias` [2,H,D], and `encoding` [L,C] gets no gradient. `options` are `alpha`,
    `prior`, `beta`, `rope` and `activation`.
    """
    check_tensor("x", x, "BSLC")
    check_tensor("bias", bias, (2, "H", "D"), like=x)
    check_tensor("weight", weight, (bias.numel(), x.shape[3]), like=x)
    return _fusion(x, autocast(weight), encoding, bias, rope_base=10000.0, scale=None, **options)


def encoded(x: Tensor, encoding: Tensor | None) -> Tensor:
    return x if encoding is None else x + encoding.to(x.dtype)


def _check(x: Tensor, weight: Tensor, encoding: Tensor | None, bias: Tensor, **options: Any) -> str | None:
    if weight.dtype != x.dtype:
        return "autocast has yet to cast x"
    return check_map("qk", x.new_empty(()).expand(*x.shape[:3], *bias.shape), x.shape[3], options)


def _in_turn(x: Tensor, weight: Tensor, encoding: Tensor | None, bias: Tensor, **options: Any) -> Any:
    qk = F.linear(encoded(x, encoding), weight).unflatten(-1, bias.shape)
    return pooled_attention_packed(qk, x, bias=bias, **options), x, x


def _fused(x: Tensor, weight: Tensor, encoding: Tensor | None, bias: Tensor, **options: Any) -> Any:
    return _call(weight, x, *map_inputs(x.shape[1], bias.shape[2], options | {"bias": bias}), encoding)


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
        return None, sum(addends[1:], addends[0])
    (weight, source, *saved), wanted = ctx.saved_tensors, ctx.needs_input_grad
    dqk, dx, *learned = backward(dy, None, saved, ctx.settings, wanted[5], addends)
    dqk = dqk.flatten(3).flatten(0, 2)
    if wanted[1]:
        dx.flatten(0, 2).addmm_(dqk, weight)
    return dqk.T @ source.flatten(0, 2) if wanted[0] else None, dx, *learned


_call = first_order("projected_attention", _forward, _gradients)
_fusion = Fusion("projected_attention", _check, _in_turn, fused=_fused)
