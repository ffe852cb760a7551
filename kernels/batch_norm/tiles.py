"""Tiles of a dense [B,C,...] tensor. A row is one position of one sample; the contiguous axis comes last in a tile."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastfusion.kernels.common.alignment import aligned

# Rows of `gradients` [7,C]. The first three are the gradients of the weight, the bias and the input's bias. With g the
# gradient under the activation, the others give dx = SCALE·g − sample weight·(OFFSET + SLOPE·(x − CENTRE)).
SCALE, OFFSET, SLOPE, CENTRE = (tl.constexpr(row) for row in range(3, 7))


class Tiling(NamedTuple):
    rows: int
    channels: int
    row_axis: int  # 0 for channels-last, else 1
    align: int  # divides the length of the contiguous axis


@triton.jit
def channels_of(block: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(block * T.channels + tl.arange(0, T.channels), T.row_axis)


@triton.jit
def tile_of(
    row_block: tl.tensor,
    channel: tl.tensor,
    sample_weight: tl.tensor,
    B: tl.tensor,
    C: tl.tensor,
    R: tl.tensor,
    T: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A tile's offsets, which of them exist, which belong to a present sample, and each row's weight."""
    row = tl.expand_dims(row_block * T.rows + tl.arange(0, T.rows), 1 - T.row_axis)
    if T.row_axis == 0:
        C = aligned(C, T.align)
        offsets = row.to(tl.int64) * C + channel
    else:
        R = aligned(R, T.align)
        offsets = ((row // R).to(tl.int64) * C + channel) * R + row % R
    exists = (row < B * R) & (channel < C)
    if sample_weight is None:
        weight, present = (row < B * R).to(tl.float32), exists
    else:
        weight = tl.load(sample_weight + row // R, row < B * R, 0.0).to(tl.float32)
        present = exists & (weight > 0)
    return offsets, exists, present, weight


@triton.jit
def per_channel(values: tl.tensor, channel: tl.tensor, C: tl.tensor, DEFAULT: tl.constexpr) -> tl.tensor:
    """One value for each channel, or `DEFAULT` if there is no such tensor."""
    return DEFAULT if values is None else tl.load(values + channel, channel < C, DEFAULT).to(tl.float32)


@triton.jit
def centre_and_rstd(
    mean: tl.tensor, var: tl.tensor, input_bias: tl.tensor, channel: tl.tensor, C: tl.tensor, eps: tl.tensor
) -> tuple[tl.tensor, ...]:
    centre = per_channel(mean, channel, C, 0.0) - per_channel(input_bias, channel, C, 0.0)
    return centre, 1.0 if var is None else tl.rsqrt(per_channel(var, channel, C, 1.0) + eps)


@triton.jit
def load_coefficients(gradients: tl.tensor, channel: tl.tensor, mask: tl.tensor, C: tl.tensor) -> tuple[tl.tensor, ...]:
    """dx's scale, offset, slope and centre."""
    return (
        tl.load(gradients + SCALE * C + channel, mask, 0.0),
        tl.load(gradients + OFFSET * C + channel, mask, 0.0),
        tl.load(gradients + SLOPE * C + channel, mask, 0.0),
        tl.load(gradients + CENTRE * C + channel, mask, 0.0),
    )


@triton.jit
def through_norm(g: tl.tensor, x: tl.tensor, weight: tl.tensor, coefficients: tl.tuple) -> tl.tensor:
    """dx, for rows of the given weight in the statistics."""
    scale, offset, slope, centre = coefficients
    return scale * g - weight * tl.fma(slope, x.to(tl.float32) - centre, offset)


@triton.jit
def _bit_positions() -> tl.tensor:
    # With 128 threads loading 8 elements four times, each thread's own elements make up one word.
    return tl.arange(0, 4)[:, None, None] * 8 + tl.arange(0, 8)[None, None, :]


@triton.jit
def store_signs(signs: tl.tensor, tile: tl.tensor, positive: tl.tensor) -> None:
    """The backward pass needs only the sign under the activation: a sixteenth of the bytes of the output."""
    bits = tl.reshape(positive.to(tl.int32), (4, 128, 8)) << _bit_positions()
    tl.store(signs + tile.to(tl.int64) * 128 + tl.arange(0, 128), tl.sum(tl.sum(bits, 2), 0))


@triton.jit
def under_activation(gradient: tl.tensor, signs: tl.tensor, tile: tl.tensor, negative_slope: tl.tensor) -> tl.tensor:
    if signs is not None:
        words = tl.load(signs + tile.to(tl.int64) * 128 + tl.arange(0, 128))[None, :, None]
        positive = tl.reshape(words & (1 << _bit_positions()), gradient.shape) != 0
        gradient = tl.where(positive, gradient, gradient * negative_slope)
    return gradient
