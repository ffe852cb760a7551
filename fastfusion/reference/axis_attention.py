"""Softmax attention along one axis of a modality × time grid."""

import torch
from torch import Tensor


def axis_attention(
    q: Tensor, k: Tensor, v: Tensor, axis: str, *, scale: float | None = None, mask: Tensor | None = None
) -> Tensor:
    """softmax(scale · q·kᵀ) · v along "time" or "modality", for q, k, v [B,N,T,H,D]."""
    dim = {"modality": 1, "time": 2}[axis]
    if mask is not None:  # a weight of zero would not stop a NaN
        q, k, v = (torch.where(mask[..., None, None], x, 0.0) for x in (q, k, v))
    q, k, v = (x.movedim(dim, -2) for x in (q, k, v))  # [B, other axis, H, L, D]
    scores = q * (q.shape[-1] ** -0.5 if scale is None else scale) @ k.mT
    if mask is not None:
        # An absent token's row stays finite, even where the whole axis is absent; its output is dropped below.
        present = mask.movedim(dim, -1)[:, :, None]
        scores = scores.masked_fill(present[..., :, None] & ~present[..., None, :], -torch.inf)
    out = (scores.softmax(-1) @ v).movedim(-2, dim)
    return out if mask is None else torch.where(mask[..., None, None], out, 0.0)


def axis_attention_packed(qkv: Tensor, axis: str, *, scale: float | None = None, mask: Tensor | None = None) -> Tensor:
    """`axis_attention` from qkv [B,N,T,3,H,D] to [B,N,T,H,D]."""
    q, k, v = qkv.unbind(3)
    return axis_attention(q, k, v, axis, scale=scale, mask=mask)
