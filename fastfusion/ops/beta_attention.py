"""Attention with rotary position encoding and Softmax-β."""

import math

import torch
from torch import Tensor

from fastfusion import reference
from fastfusion.backend import runs_fused
from fastfusion.ops._attention import attention, checked_scale, limit
from fastfusion.ops._checks import autocast, check_beta, check_like, check_tensor


def beta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    beta: float | Tensor = 1.0,
    rope: bool = True,
    rope_base: float = 10000.0,
    scale: float | None = None,
    mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """Softmax-β(scale · rope(q)·rope(k)ᵀ) · v, where Softmax-β(s)_j = exp(s_j) / (Σ exp(s) + β).

    With `beta=0, rope=False` this is `scaled_dot_product_attention`. Memory grows linearly with the lengths.

    Args:
        q: [B,H,Lq,D], in float32, float16 or bfloat16, with any strides. The kernels take D up to 128.
        k: [B,H,Lk,D], with Lk at least 1.
        v: [B,H,Lk,D].
        beta: a number >= 0, or a tensor [H] of them, which gets a gradient. A negative entry gives NaN.
        rope: turn channels (2i, 2i+1) of token m, in q and k, by m·rope_base^(-2i/D). D must be even.
        rope_base: the base of RoPE's frequencies.
        scale: positive; 1/√D by default.
        mask: bool [B,Lk], True for the keys to attend to. The others may hold anything, NaN included.
        causal: query i sees keys 0 to i.

    Returns:
        [B,H,Lq,D]. A query that sees no key gives zeros, with zero gradients.
    """
    q, k, v = autocast(q), autocast(k), autocast(v)
    check_tensor("q", q, ("B", "H", "Lq", "D"))
    batch, heads, _, head_size = q.shape
    check_like("k", k, (batch, heads, "Lk", head_size), q)
    check_like("v", v, k.shape, q)
    scale = checked_scale(scale, "q", q)
    _check_options("k", k, heads, k.shape[2], beta, rope, rope_base, mask)
    if runs_fused("beta_attention", q, limit(q)):
        return _fused(q, k, v, "bht", beta, rope, rope_base, scale, mask, causal)
    return reference.beta_attention(
        q, k, v, beta=beta, rope=rope, rope_base=rope_base, scale=scale, mask=mask, causal=causal
    )


def beta_attention_packed(
    qkv: Tensor,
    *,
    beta: float | Tensor = 1.0,
    rope: bool = True,
    rope_base: float = 10000.0,
    scale: float | None = None,
    mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """`beta_attention` from one projection qkv [B,L,3,H,D], read in place, to [B,L,H,D].

    Its gradient is written as one tensor, which spares the copy that autograd makes for slices.
    """
    qkv = autocast(qkv)
    check_tensor("qkv", qkv, ("B", "L", 3, "H", "D"))
    scale = checked_scale(scale, "qkv", qkv)
    _check_options("qkv", qkv, qkv.shape[3], qkv.shape[1], beta, rope, rope_base, mask)
    if runs_fused("beta_attention_packed", qkv, limit(qkv)):
        return _fused(qkv, None, None, "bth", beta, rope, rope_base, scale, mask, causal)
    return reference.beta_attention_packed(
        qkv, beta=beta, rope=rope, rope_base=rope_base, scale=scale, mask=mask, causal=causal
    )


def _check_options(
    name: str, k: Tensor, heads: int, keys: int, beta: float | Tensor, rope: bool, rope_base: float, mask: Tensor | None
) -> None:
    if keys == 0:
        raise ValueError(f"{name} must have at least one token")
    check_beta(beta, heads, k)
    if rope and k.shape[-1] % 2:
        raise ValueError(f"{name} must have an even head size for rope, not {k.shape[-1]}")
    if isinstance(rope_base, Tensor):  # it would get no gradient
        raise TypeError("rope_base must be a number")
    if rope and not 0 < rope_base < math.inf:
        raise ValueError(f"rope_base must be positive and finite, not {rope_base}")
    if mask is not None:
        check_tensor("mask", mask, (k.shape[0], keys), like=k, dtype=torch.bool)


def _fused(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    layout: str,
    beta: float | Tensor,
    rope: bool,
    rope_base: float,
    scale: float,
    mask: Tensor | None,
    causal: bool,
) -> Tensor:
    betas, number = (beta, 0.0) if isinstance(beta, Tensor) else (None, float(beta))
    return attention(q, k, v, mask, betas, layout, number, float(rope_base) if rope else None, scale, bool(causal))[0]
