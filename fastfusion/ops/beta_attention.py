"""Attention with rotary position encoding and Softmax-β."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastfusion import reference
from fastfusion.ops._attention import attention, limit, scale_for
from fastfusion.ops._checks import autocast, check_beta, check_like, check_scores, check_tensor
from fastfusion.ops._dispatch import Operator
from fastfusion.ops.cpu import attention as native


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
    return _apart(q, k, v, beta=beta, rope=rope, rope_base=rope_base, scale=scale, mask=mask, causal=causal)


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
    return _packed(autocast(qkv), beta=beta, rope=rope, rope_base=rope_base, scale=scale, mask=mask, causal=causal)


def _check(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> str | None:
    check_tensor("q", q, ("B", "H", "Lq", "D"))
    batch, heads, _, head_size = q.shape
    check_like("k", k, (batch, heads, "Lk", head_size), q)
    check_like("v", v, k.shape, q)
    if k.shape[2] == 0:
        raise ValueError("k must have at least one token")
    return _check_options("q", q, heads, k.shape[2], options)


def _check_packed(qkv: Tensor, **options: Any) -> str | None:
    check_tensor("qkv", qkv, ("B", "L", 3, "H", "D"))
    if qkv.shape[1] == 0:
        raise ValueError("qkv must have at least one token")
    return _check_options("qkv", qkv, qkv.shape[3], qkv.shape[1], options)


def _check_options(name: str, q: Tensor, heads: int, keys: int, options: dict[str, Any]) -> str | None:
    check_scores(name, q, options["scale"], options["rope"], options["rope_base"])
    check_beta(options["beta"], heads, q)
    if options["mask"] is not None:
        check_tensor("mask", options["mask"], (q.shape[0], keys), like=q, dtype=torch.bool)
    return limit(q)


def _run(
    kernels: Callable[..., Tensor],
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    beta: float | Tensor,
    rope: bool,
    rope_base: float,
    scale: float | None,
    mask: Tensor | None,
    causal: bool,
) -> Tensor:
    """Without k and v, q is packed."""
    betas, number = (beta, 0.0) if isinstance(beta, Tensor) else (None, float(beta))
    layout, base = "bth" if k is None else "bht", float(rope_base) if rope else None
    return kernels(q, k, v, mask, betas, layout, number, base, scale_for(q, scale), bool(causal))


_fused, _native = partial(_run, attention), partial(_run, native.attention)
_apart = Operator("beta_attention", _check, reference.beta_attention, fused=_fused, cpu=_native)
_packed = Operator("beta_attention_packed", _check_packed, reference.beta_attention_packed, fused=_fused, cpu=_native)
