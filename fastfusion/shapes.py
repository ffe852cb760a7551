"""Shapes and strides of the kernels' outputs, shared by the launchers and by the fakes that torch.compile traces."""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

NORM_TILE = 4096
"""Elements in a tile of the batch-norm kernels, which keep one sign bit for each."""
NORM_GRADIENT_ROWS = 7
"""Per-channel results of batch norm's backward sums; kernels/batch_norm/tiles.py names them."""


def channels_last(x: Tensor) -> bool:
    """Whether x[B,C,...] is best walked with its channels innermost."""
    return x.stride(1) == 1 or prod(x.shape[2:]) == 1


def empty_like_dense(x: Tensor, last: bool | None = None) -> Tensor:
    """An empty [B,C,...] tensor without gaps: channels-last if `last` (by default, if x is), else contiguous."""
    if not (channels_last(x) if last is None else last):
        return torch.empty_like(x, memory_format=torch.contiguous_format)
    if x.ndim == 4:
        return torch.empty_like(x, memory_format=torch.channels_last)
    strides, step = [], x.shape[1]
    for size in reversed(x.shape[2:]):
        strides.append(step)
        step *= size
    return x.new_empty_strided(x.shape, (step, 1, *reversed(strides)))


def dense(x: Tensor, last: bool | None = None) -> Tensor:
    """x, or else a copy of it, laid out as `empty_like_dense` would be."""
    last = channels_last(x) if last is None else last
    if last and x.ndim == 4:  # the common case, which needs no view
        fits = x.is_contiguous(memory_format=torch.channels_last)
    else:
        fits = (x.movedim(1, -1) if last else x).is_contiguous()
    return x if fits else empty_like_dense(x, last).copy_(x)


def in_format(x: Tensor, last: bool) -> Tensor:
    """A saved x in the format that the forward pass walked. Saved-tensor hooks, such as offloading, may change it."""
    return x if channels_last(x) == last else empty_like_dense(x, last).copy_(x)


def norm_tile(x: Tensor) -> tuple[int, int]:
    """Rows and channels in a batch-norm tile of x[B,C,...]. A row is one position of one sample."""
    channels = 16 if not channels_last(x) or x.shape[1] <= 16 else 32 if x.shape[1] <= 32 else 64
    return NORM_TILE // channels, channels


def empty_signs(x: Tensor, negative_slope: float) -> Tensor:
    """One bit for each element of each batch-norm tile; nothing where there is no activation."""
    rows, channels = norm_tile(x)
    tiles = (x.numel() // x.shape[1] + rows - 1) // rows * ((x.shape[1] + channels - 1) // channels)
    return x.new_empty((0 if negative_slope == 1 else tiles, NORM_TILE // 32), dtype=torch.int32)


def padded_tokens(tokens: int) -> int:
    """Row length of an attention map inside the kernels: zero-padded, so that rows load in aligned vectors."""
    return (tokens + 15) // 16 * 16


def lse_dtype(q: Tensor) -> torch.dtype:
    """Attention's log-sum-exp needs more digits than its output: beside a score of 1e4, float32 keeps three."""
    return torch.float64 if q.dtype == torch.float32 else torch.float32


def stacked_attention_buffers(qkv: Tensor) -> tuple[Tensor, Tensor]:
    """The output for qkv [G,B,N,T,3,H,D], and each member's log-sum-exp, padded so that all start aligned."""
    out = qkv.new_empty((*qkv.shape[:4], *qkv.shape[5:]))
    rows = (prod(out.shape[1:-1]) + 3) // 4 * 4
    return out, qkv.new_empty((qkv.shape[0], rows), dtype=lse_dtype(qkv))


class CsaBuffers(NamedTuple):
    """What CSA's forward pass leaves for its backward pass. A line is a row or a column of one part's grid."""

    logit: Tensor  # one value for each group at each position, in x's dtype and in the order of x's format
    means: Tensor  # [B,lines,C]
    gates: Tensor  # [B,lines,C]
    summary: Tensor  # [B,parts,14,C]; kernels/csa/tiles.py names the rows
    stencil: Tensor  # [parts,9,c]

    @classmethod
    def empty(cls, x: Tensor, parts: int, c: int) -> "CsaBuffers":
        (batch, channels, height, width), parts = x.shape, max(parts, 1)
        lines = (batch, parts * height + width, channels)
        shapes = (lines, lines, (batch, parts, 14, channels), (parts if batch else 0, 9, c))
        logit = x.new_empty((batch, channels // c * height * width))
        return cls(logit, *(x.new_empty(shape, dtype=torch.float32) for shape in shapes))
