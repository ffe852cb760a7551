"""Temporal shift as one copy. The backward pass is the same copy in the other direction."""

import triton
import triton.language as tl
from torch import Tensor

from fastfusion.kernels.launch import ceil_div, launch

BLOCK = 2048


@triton.jit(do_not_specialize=["steps", "direction"])
def temporal_shift_copy(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    steps: tl.tensor,
    direction: tl.tensor,
    frame_size: tl.tensor,
    channel_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    FOLD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(frame_size, BLOCK)
    frame = tl.program_id(0) // blocks
    offset = (tl.program_id(0) % blocks) * BLOCK + tl.arange(0, BLOCK)
    inside = offset < frame_size
    channel = (offset // channel_stride) % CHANNELS
    shift = tl.where(channel < FOLD, direction, tl.where(channel < 2 * FOLD, -direction, 0))
    step = frame % steps + shift
    x = tl.load(x_ptr + (frame + shift).to(tl.int64) * frame_size + offset, inside & (step >= 0) & (step < steps), 0)
    tl.store(y_ptr + frame.to(tl.int64) * frame_size + offset, x, inside)


def shift(x: Tensor, fold: int, direction: int, channels_last: bool) -> Tensor:
    batch, steps, channels, height, width = x.shape
    frame_size = channels * height * width
    within_frame = (1, width * channels, channels) if channels_last else (height * width, width, 1)
    y = x.new_empty_strided(x.shape, (steps * frame_size, frame_size, *within_frame))
    x = (x.movedim(2, -1) if channels_last else x).contiguous()
    grid = (batch * steps * ceil_div(frame_size, BLOCK),)
    launch(temporal_shift_copy, grid, x, y, steps, direction, frame_size, within_frame[0], channels, fold, BLOCK)
    return y
