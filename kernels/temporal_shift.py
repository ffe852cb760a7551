"""Temporal shift as one copy. The backward pass is the same copy in the other direction."""

import triton
import triton.language as tl
from torch import Tensor

from fastfusion.kernels.common.alignment import aligned, alignment
from fastfusion.kernels.runtime.launch import ceil_div, launch
from fastfusion.kernels.runtime.replay import replayed

BLOCK = 2048


@triton.jit(do_not_specialize=["steps", "direction"])
def temporal_shift_copy(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    steps: tl.tensor,
    direction: tl.tensor,
    frame_size: tl.tensor,
    fold: tl.tensor,
    PERIOD: tl.constexpr,
    FRAME_ALIGN: tl.constexpr,
    FOLD_ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Of every PERIOD elements (0 for a whole frame), the first `fold` move one way and the next the other."""
    frame_size, fold = aligned(frame_size, FRAME_ALIGN), aligned(fold, FOLD_ALIGN)
    blocks = tl.cdiv(frame_size, BLOCK)
    frame = tl.program_id(0) // blocks
    offset = (tl.program_id(0) % blocks) * BLOCK + tl.arange(0, BLOCK)
    inside = offset < frame_size
    place = offset % PERIOD if PERIOD else offset
    shift = tl.where(place < fold, direction, tl.where(place < 2 * fold, -direction, 0))
    step = frame % steps + shift
    x = tl.load(x_ptr + (frame + shift).to(tl.int64) * frame_size + offset, inside & (step >= 0) & (step < steps), 0)
    tl.store(y_ptr + frame.to(tl.int64) * frame_size + offset, x, inside)


@replayed
def shift(x: Tensor, fold: int, direction: int, channels_last: bool) -> Tensor:
    batch, steps, channels, height, width = x.shape
    frame_size = channels * height * width
    within_frame = (1, width * channels, channels) if channels_last else (height * width, width, 1)
    y = x.new_empty_strided(x.shape, (steps * frame_size, frame_size, *within_frame))
    x = (x.movedim(2, -1) if channels_last else x).contiguous()
    grid = (batch * steps * ceil_div(frame_size, BLOCK),)
    fold, period = fold * within_frame[0], channels if channels_last else 0
    sizes = (steps, direction, frame_size, fold, period, alignment(frame_size), alignment(fold), BLOCK)
    launch(temporal_shift_copy, grid, x, y, *sizes)
    return y
