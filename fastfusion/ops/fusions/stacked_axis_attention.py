"""Axis attention on each member of a stack, written into one buffer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfusion.ops._attention import limit, scale_for
from fastfusion.ops._checks import autocast, check_scores, check_tensor
from fastfusion.ops._dispatch import Fusion
from fastfusion.ops._library import define, differentiable
from fastfusion.ops.axis_attention import LAYOUTS, axis_attention_packed
from fastfusion.settings import check_choice
from fastfusion.shapes import stacked_attention_buffers


def stacked_axis_attention(qkv: Tensor, axes: Sequence[str], mask: Tensor | None = None) -> Tensor:
    """`axis_attention_packed` on each member of qkv [G,B,N,T,3,H,D] along its own axis, with no copy to stack them."""
    return _fusion(autocast(qkv), axes, mask)


def _check(qkv: Tensor, axes: Sequence[str], mask: Tensor | None) -> str | None:
    check_tensor("qkv", qkv, (len(axes), "B", "N", "T", 3, "H", "D"))
    check_scores("qkv", qkv, None)
    for axis in axes:
        check_choice("axis", axis, LAYOUTS)
    if mask is not None:
        check_tensor("mask", mask, qkv.shape[1:4], like=qkv, dtype=torch.bool)
    return limit(qkv)


def _in_turn(qkv: Tensor, axes: Sequence[str], mask: Tensor | None) -> Tensor:
    members = zip(qkv.unbind(), axes, strict=True)
    return torch.stack([axis_attention_packed(member, axis, mask=mask) for member, axis in members])


def _fused(qkv: Tensor, axes: Sequence[str], mask: Tensor | None) -> Tensor:
    return _call(qkv, mask, [LAYOUTS[axis] for axis in axes], scale_for(qkv, None))[0]


_STACK = "Tensor qkv, Tensor? mask, str[] layouts, float scale"
_forward = define(
    f"stacked_attention({_STACK}) -> (Tensor, Tensor)",
    "stacked_attention:forward",
    lambda qkv, *_: stacked_attention_buffers(qkv),
)
_backward = define(
    f"stacked_attention_backward(Tensor dout, Tensor out, Tensor lse, {_STACK}) -> Tensor",
    "stacked_attention:backward",
    lambda dout, out, lse, qkv, *_: qkv.new_empty(qkv.shape),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:2])
    ctx.options = inputs[2:]


_call = differentiable(_forward, _save, lambda ctx, dout, _: (_backward(dout, *ctx.saved_tensors, *ctx.options),))
_fusion = Fusion("stacked_axis_attention", _check, _in_turn, fused=_fused, eager_only=False)
