"""Each channel's weighted mean and variance, in two deterministic stages."""

import triton
import triton.language as tl

from fastfusion.kernels.batch_norm.tiles import channels_of, per_channel, tile_of

MAX_CHUNKS = tl.constexpr(512)
"""Partial results for each channel, which the second stage loads as one tile."""


@triton.jit
def merge(count: tl.tensor, mean: tl.tensor, spread: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Pool counts, means and sums of squared deviations along an axis (Chan et al., 1979)."""
    total = tl.sum(count, AXIS, keep_dims=True)
    share = count / tl.where(total > 0, total, 1.0)
    pooled = tl.sum(share * mean, AXIS, keep_dims=True)
    pooled += tl.sum(share * (mean - pooled), AXIS, keep_dims=True)  # takes out the rounding of the first sum
    return total, pooled, tl.sum(spread + count * (mean - pooled) * (mean - pooled), AXIS, keep_dims=True)


@triton.jit(do_not_specialize=["B"])
def batch_norm_moments(
    x: tl.tensor,
    sample_weight: tl.tensor,
    partials: tl.tensor,
    B: tl.tensor,
    C: tl.tensor,
    R: tl.tensor,
    T: tl.constexpr,
) -> None:
    """Welford's update on each element of a tile, so the variance never cancels."""
    chunk, chunks, row_blocks = tl.program_id(1), tl.num_programs(1), tl.cdiv(B * R, T.rows)
    channel = channels_of(tl.program_id(0), T)
    count = tl.expand_dims(tl.zeros((T.rows,), tl.float32), 1 - T.row_axis)
    mean = count * channel
    spread = mean
    for step in range(chunk, row_blocks, chunks):
        # From the end, which x's producer has just left in L2.
        offsets, _, present, weight = tile_of(row_blocks - 1 - step, channel, sample_weight, B, C, R, T)
        values = tl.load(x + offsets, present, 0.0).to(tl.float32)
        count += weight
        deviation = values - mean
        mean += deviation * (weight / tl.where(count > 0, count, 1.0))
        spread += weight * deviation * (values - mean)
    moments = merge(count, mean, spread, T.row_axis)
    for index in tl.static_range(3):
        tl.store(partials + (chunk * 3 + index) * C + channel, moments[index], channel < C)


@triton.jit
def update_running(running: tl.tensor, value: tl.tensor, mask: tl.tensor, momentum: tl.tensor) -> None:
    old = tl.load(running, mask).to(tl.float32)
    tl.debug_barrier()  # every warp reads these few values, and one of them writes
    tl.store(running, (1 - momentum) * old + momentum * value, mask)


@triton.jit(do_not_specialize=["chunks"])
def batch_norm_statistics(
    partials: tl.tensor,
    input_bias: tl.tensor,
    mean: tl.tensor,
    var: tl.tensor,
    count: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batches: tl.tensor,
    mean_stride: tl.tensor,
    var_stride: tl.tensor,
    chunks: tl.tensor,
    C: tl.tensor,
    momentum: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    chunk, channel = tl.arange(0, MAX_CHUNKS)[:, None], tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    partials += chunk * 3 * C + channel
    inside = (chunk < chunks) & (channel < C)
    moments = tl.load(partials, inside, 0.0), tl.load(partials + C, inside, 0.0), tl.load(partials + 2 * C, inside, 0.0)
    total, pooled, spread = merge(moments[0], moments[1], moments[2], 0)
    variance = spread / tl.where(total > 0, total, 1.0)
    tl.store(mean + channel, pooled, channel < C)
    tl.store(var + channel, variance, channel < C)
    tl.store(count + channel, total, channel == 0)
    if batches is not None and tl.program_id(0) == 0:
        tl.atomic_add(batches, 1, sem="relaxed")  # one thread's work; a load and a store would race between warps
    if running_mean is not None:
        seen, unbiased = (channel < C) & (total > 0), spread / tl.where(total > 1, total - 1, 1.0)
        update_running(
            running_mean + channel * mean_stride, pooled + per_channel(input_bias, channel, C, 0.0), seen, momentum
        )
        update_running(running_var + channel * var_stride, unbiased, seen, momentum)
