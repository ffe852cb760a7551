"""MAFormer's attention: one map for each sample and head, shared by all segments."""

import torch
from einops import rearrange
from torch import Tensor

from fastfusion.reference.rope import rotate
from fastfusion.reference.softmax_beta import softmax_beta


def attention_map(
    q: Tensor,
    k: Tensor,
    *,
    alpha: Tensor | None = None,
    prior: Tensor | None = None,
    beta: float | Tensor = 1.0,
    rope: bool = True,
    rope_base: float = 10000.0,
    scale: float | None = None,
    activation: str = "softmax",
) -> Tensor:
    """See `ops.attention_map`."""
    segments, head_size = q.shape[1], q.shape[4]
    scale = 1 / (segments * head_size**0.5) if scale is None else scale
    q, k = (rearrange(t, "b s l h d -> b h s l d") for t in (q, k))
    if rope:
        q, k = rotate(q, rope_base), rotate(k, rope_base)
    scores = torch.einsum("bhsud,bhswd->bhuw", q * scale, k)
    weights = softmax_beta(scores, beta) if activation == "softmax" else getattr(torch, activation)(scores)
    if alpha is not None:
        weights = alpha[:, None, None] * weights
    if prior is not None:
        weights = weights + prior
    return weights.to(scores.dtype)


def apply_map(map: Tensor, x: Tensor) -> Tensor:
    """See `ops.apply_map`."""
    return torch.einsum("bhuw,bswc->bsuhc", map, x).contiguous()


def pooled_attention(
    q: Tensor,
    k: Tensor,
    x: Tensor,
    *,
    alpha: Tensor | None = None,
    prior: Tensor | None = None,
    beta: float | Tensor = 1.0,
    rope: bool = True,
    rope_base: float = 10000.0,
    scale: float | None = None,
    activation: str = "softmax",
) -> Tensor:
    """See `ops.pooled_attention`."""
    map = attention_map(
        q, k, alpha=alpha, prior=prior, beta=beta, rope=rope, rope_base=rope_base, scale=scale, activation=activation
    )
    return apply_map(map, x)


def pooled_attention_packed(
    qk: Tensor,
    x: Tensor,
    *,
    bias: Tensor | None = None,
    alpha: Tensor | None = None,
    prior: Tensor | None = None,
    beta: float | Tensor = 1.0,
    rope: bool = True,
    rope_base: float = 10000.0,
    scale: float | None = None,
    activation: str = "softmax",
) -> Tensor:
    """See `ops.pooled_attention_packed`."""
    q, k = (qk if bias is None else qk + bias.to(qk.dtype)).unbind(3)
    return pooled_attention(
        q, k, x, alpha=alpha, prior=prior, beta=beta, rope=rope, rope_base=rope_base, scale=scale, activation=activation
    )
