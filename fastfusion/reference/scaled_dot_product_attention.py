"""PyTorch's attention function."""

import torch
from torch import Tensor

from fastfusion.reference import dropout
from fastfusion.reference.softmax_beta import biased, softmax_beta


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """dropout(softmax(scale · query·keyᵀ + attn_mask)) · value."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    if attn_mask is not None:
        scores = biased(scores, torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask)
    weights = softmax_beta(scores, 0.0) if key.shape[-2] else scores
    if dropout_p:
        weights = weights * dropout.draw_kept(weights.shape, dropout_p, query.device) * dropout.gain(dropout_p)
    return weights.to(value.dtype) @ value


def scaled_dot_product_attention_packed(
    qkv: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """`scaled_dot_product_attention` from qkv [...,L,3,H,E] to [...,L,H,E]."""
    query, key, value = qkv.transpose(-4, -2).unbind(-3)
    out = scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)
    return out.transpose(-3, -2)
