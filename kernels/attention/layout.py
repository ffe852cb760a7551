"""Where the operators keep their axes, and the buffers that the kernels fill. Needs no Triton.

The kernels see every call as batch × group × head sequences of tokens. A layout names the axes in front of the
channels by those initials: "bht" is [B,H,L,D], and "btgh" is [B,N,T,H,D] attended along N. A packed tensor has one
more axis, for q, k and v, in front of the last two.
"""

import torch
from torch import Tensor

from fastfusion.shapes import lse_dtype

# The arguments of the operators. Without k and v, q is packed.
SCHEMA = (
    "Tensor q, Tensor? k, Tensor? v, Tensor? mask, Tensor? betas,"
    " str layout, float beta, float? rope_base, float scale, bool causal"
)


def unpack(q: Tensor, k: Tensor | None = None, v: Tensor | None = None) -> tuple[Tensor, ...]:
    """q, k and v; a lone tensor is packed."""
    return q.unbind(-3) if k is None or v is None else (q, k, v)


def empty_like(x: Tensor, layout: str) -> Tensor:
    if layout == "bht" and x.stride(1) < x.stride(2):  # stays a transposed [B,L,H,D], so that merging heads is free
        return torch.empty_permuted(x.shape, (0, 2, 1, 3), dtype=x.dtype, device=x.device)
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def forward_buffers(q: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """The output, and each row's log-sum-exp in the unit of the scores, as [batch, group·head, token]."""
    shape = q.shape
    members = shape[layout.index("h")] * (shape[layout.index("g")] if "g" in layout else 1)
    return empty_like(q, layout), q.new_empty((shape[0], members, shape[layout.index("t")]), dtype=lse_dtype(q))


def gradient_buffers(q: Tensor, k: Tensor | None, v: Tensor | None, layout: str) -> list[Tensor]:
    """One buffer for each input that is there."""
    return [empty_like(x, layout) for x in (q, k, v) if x is not None]
