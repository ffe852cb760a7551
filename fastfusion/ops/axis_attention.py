"""Softmax attention along one axis of a modality × time grid."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fastfusion import reference
from fastfusion.kernels.attention.layout import Arguments
from fastfusion.ops._attention import attention, limit, scale_for
from fastfusion.ops._checks import autocast, check_like, check_scores, check_tensor
from fastfusion.ops._dispatch import Operator
from fastfusion.ops.cpu import attention as native
from fastfusion.settings import check_choice

LAYOUTS = {"time": "bgth", "modality": "btgh"}


def axis_attention(
    q: Tensor, k: Tensor, v: Tensor, axis: str, *, scale: float | None = None, mask: Tensor | None = None
) -> Tensor:
    """softmax(scale · q·kᵀ) · v along one axis, which may have any length.

    Args:
        q: [B,N,T,H,D], in float32, float16 or bfloat16, with any strides. The kernels take D up to 128.
        k: the same shape.
        v: the same shape.
        axis: "time" attends within each modality, and "modality" within each step.
        scale: positive; 1/√D by default.
        mask: bool [B,N,T], True for the tokens that are present. The others may hold anything, NaN included.

    Returns:
        [B,N,T,H,D]. Absent tokens give zeros and get zero gradients.
    """
    return _apart(autocast(q), autocast(k), autocast(v), axis=axis, scale=scale, mask=mask)


def axis_attention_packed(qkv: Tensor, axis: str, *, scale: float | None = None, mask: Tensor | None = None) -> Tensor:
    """`axis_attention` from one projection qkv [B,N,T,3,H,D], read in place, to [B,N,T,H,D].

    Its gradient is written as one tensor, which spares the copy that autograd makes for slices.
    """
    return _packed(autocast(qkv), axis=axis, scale=scale, mask=mask)


def _check_options(name: str, q: Tensor, axis: str, scale: float | None, mask: Tensor | None) -> str | None:
    check_scores(name, q, scale)
    check_choice("axis", axis, LAYOUTS)
    if mask is not None:
        check_tensor("mask", mask, q.shape[:3], like=q, dtype=torch.bool)
    return limit(q)


def _check(q: Tensor, k: Tensor, v: Tensor, axis: str, scale: float | None, mask: Tensor | None) -> str | None:
    check_tensor("q", q, ("B", "N", "T", "H", "D"))
    check_like("k", k, q.shape, q)
    check_like("v", v, q.shape, q)
    return _check_options("q", q, axis, scale, mask)


def _check_packed(qkv: Tensor, axis: str, scale: float | None, mask: Tensor | None) -> str | None:
    check_tensor("qkv", qkv, ("B", "N", "T", 3, "H", "D"))
    return _check_options("qkv", qkv, axis, scale, mask)


def _run(
    kernels: Callable[..., Tensor],
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    axis: str,
    scale: float | None,
    mask: Tensor | None,
) -> Tensor:
    """Without k and v, q is packed."""
    return kernels(*Arguments(q, k, v, mask=mask, layout=LAYOUTS[axis], scale=scale_for(q, scale)))


_fused, _native = partial(_run, attention), partial(_run, native.attention)
_apart = Operator("axis_attention", _check, reference.axis_attention, fused=_fused, cpu=_native)
_packed = Operator("axis_attention_packed", _check_packed, reference.axis_attention_packed, fused=_fused, cpu=_native)
