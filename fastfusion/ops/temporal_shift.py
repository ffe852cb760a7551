"""Temporal shift."""

from typing import Any

from torch import Tensor

from fastfusion import reference
from fastfusion.ops._checks import check_tensor
from fastfusion.ops._dispatch import Operator
from fastfusion.ops._library import define, differentiable


def temporal_shift(x: Tensor, *, divisor: int = 8) -> Tensor:
    """Let a per-frame network see its neighbouring frames, by moving some channels one step in time.

    The first C // divisor channels take step t+1, the next C // divisor take step t−1, and the rest stay. Steps
    beyond the ends are zeros.

    Args:
        x: [B,T,C,H,W]. The kernel keeps channels-last frames channels-last.
        divisor: at least 2.

    Returns:
        A new tensor of x's shape and dtype.
    """
    return _operator(x, divisor=divisor)


def _check(x: Tensor, divisor: int) -> str | None:
    check_tensor("x", x, ("B", "T", "C", "H", "W"))
    if not isinstance(divisor, int) or divisor < 2:
        raise ValueError(f"divisor must be an integer of at least 2, not {divisor!r}")
    _, _, channels, height, width = x.shape
    return "a frame has 2³⁰ elements or more" if channels * height * width >= 2**30 else None


def _fused(x: Tensor, divisor: int) -> Tensor:
    return _call(x, x.shape[2] // divisor, 1, bool(x.stride(2) == 1))


def _fake(x: Tensor, fold: int, direction: int, channels_last: bool) -> Tensor:
    return x.new_empty(x.movedim(2, -1).shape).movedim(-1, 2) if channels_last else x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.fold, ctx.direction, ctx.channels_last = inputs


_SIGNATURE = "(Tensor x, int fold, int direction, bool channels_last) -> Tensor"
_backward = define(f"temporal_shift_backward{_SIGNATURE}", "temporal_shift:shift", _fake)
_forward = define(f"temporal_shift{_SIGNATURE}", "temporal_shift:shift", _fake)
_call = differentiable(_forward, _save, lambda ctx, dy: (_backward(dy, ctx.fold, -ctx.direction, ctx.channels_last),))
_operator = Operator("temporal_shift", _check, reference.temporal_shift, fused=_fused)
