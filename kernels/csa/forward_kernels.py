"""CSA's forward kernels: row gates, column gates with the statistics of u, a summary of each group, and the output."""

import triton
import triton.language as tl

from fastfusion.kernels.csa.tiles import (
    A2,
    GAIN,
    MEAN,
    OFFSET,
    RSTD,
    SUMMARY_ROWS,
    at,
    by_position,
    channels_of,
    dot3,
    gate_of,
    load_float,
    load_row,
    load_taps,
    load_vector,
    locate,
    part_of,
    prefetch,
    row_stride,
    softmax_lanes,
    sum_steps,
    token_of,
    units_of,
)


@triton.jit
def csa_row_gates(
    x: tl.tensor,
    conv1x1_weight: tl.tensor,
    conv1x1_bias: tl.tensor,
    means: tl.tensor,
    gates: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    T: tl.constexpr,
) -> None:
    C: tl.constexpr = T.channels
    sample, part, tile, block = locate(tl.cdiv(H, T.lines), T, True)
    position, _, channel, _, is_channel = units_of(block, T.lines * T.steps, T)
    first, joints, width, first_line = part_of(part, H, W, T)
    x += sample * H * W * C

    row = tile * T.lines + position // T.steps
    total = tl.zeros(channel.shape, tl.float32)
    for start in tl.range(0, width, T.steps, loop_unroll_factor=T.unroll):
        column = start + position % T.steps
        offsets = at(row, token_of(column, first, joints, T), channel, H, W, C, T)
        total += load_float(x + offsets, (row < H) & (column < width) & is_channel)
    mean = sum_steps(total, T) / width

    _, channel, _, is_channel = channels_of(block, T)
    rows = tile * T.lines + tl.arange(0, T.lines)[:, None, None]
    lines = (sample * (T.parts * H + W) + first_line + rows) * C + channel
    tl.store(means + lines, mean, (rows < H) & is_channel)
    tl.store(gates + lines, gate_of(mean, conv1x1_weight, conv1x1_bias, part, T), (rows < H) & is_channel)


@triton.jit
def csa_column_gates(
    x: tl.tensor,
    conv1x1_weight: tl.tensor,
    conv1x1_bias: tl.tensor,
    means: tl.tensor,
    gates: tl.tensor,
    strip_sums: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    strips: tl.tensor,
    T: tl.constexpr,
) -> None:
    """A column's gate is constant along it, so the moments of u follow from those of x·(row gate) in the same pass."""
    C: tl.constexpr = T.channels
    sample, part, strip, block = locate(strips, T, False)
    position, _, channel, _, is_channel = units_of(block, T.lines, T)
    first, joints, width, first_line = part_of(part, H, W, T)
    if strip * T.lines >= width:
        return
    column = strip * T.lines + position
    token, inside = token_of(column, first, joints, T), (column < width) & is_channel
    x += sample * H * W * C
    means += (sample * (T.parts * H + W) + first_line) * C
    gates += (sample * (T.parts * H + W) + first_line) * C

    # Moments about the first row's value do not cancel when the mean is far from zero.
    total = load_float(x + at(0, token, channel, H, W, C, T), inside)
    pivot = total * load_float(gates + channel, is_channel)
    linear, square = tl.zeros_like(pivot), tl.zeros_like(pivot)
    for row in tl.range(1, H, loop_unroll_factor=T.unroll):
        values = load_float(x + at(row, token, channel, H, W, C, T), inside)
        deviation = values * load_float(gates + row * C + channel, is_channel) - pivot
        total += values
        linear += deviation
        square += deviation * deviation
    total, pivot = by_position(total, T), by_position(pivot, T)
    linear, square = by_position(linear, T), by_position(square, T)

    _, channel, _, is_channel = channels_of(block, T)
    column = strip * T.lines + tl.arange(0, T.lines)[:, None, None]
    inside = (column < width) & is_channel
    gate = gate_of(total / H, conv1x1_weight, conv1x1_bias, part, T)
    tl.store(means + (H + column) * C + channel, total / H, inside)
    tl.store(gates + (H + column) * C + channel, gate, inside)

    column_mean = gate * (pivot + linear / H)
    columns = tl.minimum(width - strip * T.lines, T.lines)
    strip_mean = tl.sum(column_mean, 0, keep_dims=True) / columns
    strip_mean += (
        tl.sum(tl.where(inside, column_mean - strip_mean, 0.0), 0, keep_dims=True) / columns
    )  # exact if constant
    between = tl.where(inside, column_mean - strip_mean, 0.0)
    spread = gate * gate * tl.maximum(square - linear * linear / H, 0.0) + H * between * between
    strip_sums += ((sample * T.parts + part) * strips + strip) * 3 * C + channel
    tl.store(strip_sums, tl.sum(total, 0, keep_dims=True), is_channel)
    tl.store(strip_sums + C, strip_mean, is_channel)
    tl.store(strip_sums + 2 * C, tl.sum(spread, 0, keep_dims=True), is_channel)


@triton.jit
def csa_summary(
    x: tl.tensor,
    means: tl.tensor,
    strip_sums: tl.tensor,
    conv3x3_weight: tl.tensor,
    conv3x3_bias: tl.tensor,
    gn_weight: tl.tensor,
    gn_bias: tl.tensor,
    summary: tl.tensor,
    stencil: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    strips: tl.tensor,
    eps: tl.tensor,
    STRIP: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Everything that is constant over a group's grid. `STRIP` is the width of the strips in `strip_sums`."""
    C: tl.constexpr = T.channels
    sample, part, _, block = locate(1, T, False)
    _, channel, _, is_channel = channels_of(block, T)
    first, joints, width, first_line = part_of(part, H, W, T)
    x += sample * H * W * C
    means += (sample * (T.parts * H + W) + first_line) * C + channel
    summary += (sample * T.parts + part) * SUMMARY_ROWS * C + channel
    strip_sums += (sample * T.parts + part) * strips * 3 * C + channel
    area = H * width

    pivot = load_float(strip_sums + C, is_channel)
    total = tl.zeros((T.lines, T.groups, T.lanes), tl.float32)
    linear, square = tl.zeros_like(total), tl.zeros_like(total)
    for start in range(0, tl.cdiv(width, STRIP), T.lines):
        strip = start + tl.arange(0, T.lines)[:, None, None]
        count = H * tl.maximum(tl.minimum(width - strip * STRIP, STRIP), 0)
        sums, inside = strip_sums + strip * 3 * C, (count > 0) & is_channel
        deviation = load_float(sums + C, inside) - pivot
        total += load_float(sums, inside)
        linear += count * deviation
        square += count * deviation * deviation + load_float(sums + 2 * C, inside)
    shift = tl.sum(linear, 0, keep_dims=True) / area
    rstd = tl.rsqrt(tl.maximum(tl.sum(square, 0, keep_dims=True) / area - shift * shift, 0.0) + eps)
    whole = tl.sum(total, 0, keep_dims=True)

    norm_bias, conv_bias = load_vector(gn_bias, part, T), load_vector(conv3x3_bias, part, T)
    a1 = softmax_lanes(norm_bias, T)
    outputs, inputs = tl.arange(0, T.lanes)[None, :, None], tl.arange(0, T.lanes)[None, None, :]
    products = tl.zeros((T.groups, T.lanes, T.lanes), tl.float32)
    for tap in range(9):
        # A tap above the centre never reads the last row, one below it the first; likewise for columns.
        row, column = tl.where(tap // 3 == 0, H - 1, 0), tl.where(tap % 3 == 0, width - 1, 0)
        skips_row, skips_column = (tap // 3 != 1) & is_channel, (tap % 3 != 1) & is_channel
        corner = x + at(row, token_of(column, first, joints, T), channel, H, W, C, T)
        window = whole - width * load_float(means + row * C, skips_row)
        window -= H * load_float(means + (H + column) * C, skips_column) - load_float(corner, skips_row & skips_column)
        tl.store(summary + tap * C, window / area, is_channel)
        weights = conv3x3_weight + ((part * T.c + outputs) * T.c + inputs) * 9 + tap
        weights = load_float(weights, (outputs < T.c) & (inputs < T.c))
        products += weights * tl.reshape(window / area, (T.groups, 1, T.lanes))
        if (sample == 0) & (block == 0):
            taps = tl.sum(tl.reshape(a1, (1, T.lanes, 1)) * weights, 1, keep_dims=True)
            tl.store(stencil + (part * 9 + tap) * T.c + inputs, taps, inputs < T.c)

    a2 = softmax_lanes(tl.sum(products, 2)[None] + conv_bias, T)
    tl.store(summary + MEAN * C, pivot + shift, is_channel)
    tl.store(summary + RSTD * C, rstd, is_channel)
    tl.store(summary + A2 * C, a2, is_channel)
    tl.store(summary + GAIN * C, a2 * load_vector(gn_weight, part, T) * rstd, is_channel)
    tl.store(summary + OFFSET * C, a2 * norm_bias + a1 * conv_bias, is_channel)


@triton.jit
def csa_output(
    x: tl.tensor,
    gates: tl.tensor,
    summary: tl.tensor,
    stencil: tl.tensor,
    y: tl.tensor,
    logit: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    strips: tl.tensor,
    T: tl.constexpr,
) -> None:
    """Each row of x is loaded once and feeds three rows of logits; the one above it is then complete."""
    C: tl.constexpr = T.channels
    G: tl.constexpr = T.channels // T.c
    sample, part, strip, block = locate(strips, T, True)
    position, group, channel, is_group, is_channel = units_of(block, T.lines, T)
    first, joints, width, first_line = part_of(part, H, W, T)
    if strip * T.lines >= width:
        return
    column = strip * T.lines + position
    token, inside = token_of(column, first, joints, T), (column < width) & is_channel
    left, has_left = token_of(column - 1, first, joints, T), inside & (column > 0)
    right, has_right = token_of(column + 1, first, joints, T), inside & (column + 1 < width)
    x += sample * H * W * C
    y += sample * H * W * C
    logit += sample * H * W * G
    gates += (sample * (T.parts * H + W) + first_line) * C
    summary += (sample * T.parts + part) * SUMMARY_ROWS * C + channel

    column_gate = load_float(gates + (H + column) * C + channel, inside)
    mean, gain = load_float(summary + MEAN * C, is_channel), load_float(summary + GAIN * C, is_channel)
    offset = tl.sum(load_float(summary + OFFSET * C, is_channel), 1, keep_dims=True)
    top, middle, bottom = load_taps(stencil, part, 0, T), load_taps(stencil, part, 1, T), load_taps(stencil, part, 2, T)
    above, here, values_above = tl.zeros_like(column_gate), tl.zeros_like(column_gate), tl.zeros_like(column_gate)
    pointers = (
        x + at(0, left, channel, H, W, C, T),
        x + at(0, token, channel, H, W, C, T),
        x + at(0, right, channel, H, W, C, T),
    )
    masks, stride = (has_left, inside, has_right), row_stride(W, C, T)
    next_window, next_gate = load_row(pointers, masks, 0, stride, H), load_float(gates + channel, is_channel)
    for early in tl.static_range(1, T.prefetch):
        prefetch(x, early, token, group, (column < width) & is_group, H, W, C, T)
    for row in range(H + 1):
        if T.prefetch:
            prefetch(x, row + T.prefetch, token, group, (column < width) & is_group, H, W, C, T)
        window, row_gate = next_window, next_gate
        next_window = load_row(pointers, masks, row + 1, stride, H)
        next_gate = load_float(gates + (row + 1) * C + channel, is_channel & (row < H))
        values = window[1]
        u = values * row_gate * column_gate
        complete = tl.sum(dot3(bottom, window, above), 1, keep_dims=True) + offset
        tl.store(logit + at(row - 1, token, group, H, W, G, T), complete, (column < width) & is_group & (row > 0))
        tl.store(y + at(row - 1, token, channel, H, W, C, T), values_above * tl.sigmoid(complete), inside & (row > 0))
        above = dot3(middle, window, here + gain * (u - mean))
        here = dot3(top, window, -0.0)
        values_above = values
