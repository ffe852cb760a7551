"""Attention with rotary position encoding and Softmax-β."""

import torch
from torch import Tensor

from fastfusion.reference.rope import rotate
from fastfusion.reference.softmax_beta import softmax_beta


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
    """Softmax-β(scale · rope(q)·rope(k)ᵀ) · v, for q [B,H,Lq,D] and k, v [B,H,Lk,D]."""
    if mask is not None:  # a weight of zero would not stop a NaN
        k, v = (torch.where(mask[:, None, :, None], x, 0.0) for x in (k, v))
    if rope:
        q, k = rotate(q, rope_base), rotate(k, rope_base)
    scores = q * (q.shape[-1] ** -0.5 if scale is None else scale) @ k.mT
    if mask is not None:
        scores = scores.masked_fill(~mask[:, None, None, :], -torch.inf)
    if causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(future, -torch.inf)
    return softmax_beta(scores, beta) @ v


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
    """`beta_attention` from qkv [B,L,3,H,D] to [B,L,H,D]."""
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    out = beta_attention(q, k, v, beta=beta, rope=rope, rope_base=rope_base, scale=scale, mask=mask, causal=causal)
    return out.transpose(1, 2)
