"""Softmax attention along one axis of a modality × time grid."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfusion import reference
from fastfusion.backend import runs_fused
from fastfusion.ops._attention import attention, checked_scale, limit
from fastfusion.ops._checks import autocast, check_like, check_tensor
from fastfusion.ops._dispatch import define, differentiable
from fastfusion.shapes import stacked_attention_buffers

_LAYOUTS = {"time": "bgth", "modality": "btgh"}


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
    q, k, v = autocast(q), autocast(k), autocast(v)
    check_tensor("q", q, ("B", "N", "T", "H", "D"))
    check_like("k", k, q.shape, q)
    check_like("v", v, q.shape, q)
    scale = checked_scale(scale, "q", q)
    _check_options(q, axis, mask)
    if runs_fused("axis_attention", q, limit(q)):
        return attention(q, k, v, mask, None, _LAYOUTS[axis], 0.0, None, scale, False)[0]
    return reference.axis_attention(q, k, v, axis, scale=scale, mask=mask)


def axis_attention_packed(qkv: Tensor, axis: str, *, scale: float | None = None, mask: Tensor | None = None) -> Tensor:
    """`axis_attention` from one projection qkv [B,N,T,3,H,D], read in place, to [B,N,T,H,D].

    Its gradient is written as one tensor, which spares the copy that autograd makes for slices.
    """
    qkv = autocast(qkv)
    check_tensor("qkv", qkv, ("B", "N", "T", 3, "H", "D"))
    scale = checked_scale(scale, "qkv", qkv)
    _check_options(qkv, axis, mask)
    if runs_fused("axis_attention_packed", qkv, limit(qkv)):
        return attention(qkv, None, None, mask, None, _LAYOUTS[axis], 0.0, None, scale, False)[0]
    return reference.axis_attention_packed(qkv, axis, scale=scale, mask=mask)


_STACK = "Tensor qkv, Tensor? mask, str[] layouts, float scale"
_stacked_forward = define(
    f"stacked_attention({_STACK}) -> (Tensor, Tensor)",
    "stacked_attention:forward",
    lambda qkv, *_: stacked_attention_buffers(qkv),
)
_stacked_backward = define(
    f"stacked_attention_backward(Tensor dout, Tensor out, Tensor lse, {_STACK}) -> Tensor",
    "stacked_attention:backward",
    lambda dout, out, lse, qkv, *_: qkv.new_empty(qkv.shape),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:2])
    ctx.options = inputs[2:]


_stacked = differentiable(
    _stacked_forward,
    _save,
    lambda ctx, dout, _: (_stacked_backward(dout, *ctx.saved_tensors, *ctx.options), None, None, None),
)


def stacked_axis_attention(qkv: Tensor, axes: Sequence[str], mask: Tensor | None = None) -> Tensor:
    """`axis_attention_packed` on each member of qkv [G,B,N,T,3,H,D] along its own axis, with no copy to stack them."""
    qkv = autocast(qkv)
    check_tensor("qkv", qkv, (len(axes), "B", "N", "T", 3, "H", "D"))
    scale = checked_scale(None, "qkv", qkv)
    for axis in axes:
        _check_options(qkv, axis, mask, batch_axis=1)
    if runs_fused("axis_attention_packed", qkv, limit(qkv)):
        return _stacked(qkv, mask, [_LAYOUTS[axis] for axis in axes], scale)[0]
    members = zip(qkv.unbind(), axes, strict=True)
    return torch.stack([axis_attention_packed(member, axis, mask=mask) for member, axis in members])


def check_axis(axis: str) -> None:
    if axis not in _LAYOUTS:
        raise ValueError(f'axis must be "time" or "modality", not {axis!r}')


def _check_options(q: Tensor, axis: str, mask: Tensor | None, batch_axis: int = 0) -> None:
    check_axis(axis)
    if mask is not None:
        check_tensor("mask", mask, q.shape[batch_axis : batch_axis + 3], like=q, dtype=torch.bool)
