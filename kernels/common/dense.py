"""Kernels on [B,C,...] tensors address two layouts, channels-last and contiguous. Anything else is copied first."""

from torch import Tensor

from fastfusion.shapes import channels_last, empty_like_dense


def dense(x: Tensor, like: Tensor | None = None) -> Tensor:
    """x without gaps, in the memory format and dtype of `like` (by default its own)."""
    like = x if like is None else like
    in_order = x.movedim(1, -1) if channels_last(like) else x
    return x if in_order.is_contiguous() and x.dtype == like.dtype else empty_like_dense(like).copy_(x)


def contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]
