"""The gradients of CSA's weights, from the small arrays that the other backward kernels leave."""

import triton
import triton.language as tl

from fastfusion.kernels.csa.tiles import (
    A2,
    D_GN_WEIGHT,
    D_MEAN_X2,
    DT_SUM,
    SUMMARY_ROWS,
    load_float,
    load_vector,
    part_of,
    softmax_lanes,
)


@triton.jit
def outer_sum(
    a: tl.tensor,
    b: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    step: tl.constexpr,
    ROWS: tl.constexpr,
    T: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Σ a[r]ᵀ·b[r] [lanes,lanes] and Σ a[r] [lanes] over rows of c values, `ROWS` of them at each step."""
    WIDTH: tl.constexpr = max(T.lanes, 16)
    PACKED: tl.constexpr = WIDTH // T.lanes  # narrow rows sit side by side; their products are the diagonal blocks
    column = tl.arange(0, WIDTH)[None, :]
    products, sums = tl.zeros((WIDTH, WIDTH), tl.float32), tl.zeros((ROWS // PACKED, WIDTH), tl.float32)
    for first in range(start, end, step):
        row = first + tl.arange(0, ROWS // PACKED)[:, None] * PACKED + column // T.lanes
        offsets, inside = row * T.c + column % T.lanes, (row < end) & (column % T.lanes < T.c)
        left = load_float(a + offsets, inside)
        products = tl.dot(tl.trans(left), load_float(b + offsets, inside), products, input_precision="ieee")
        sums += left
    products = tl.where(tl.trans(column) // T.lanes == column // T.lanes, products, 0.0)
    products = tl.sum(tl.sum(tl.reshape(products, (PACKED, T.lanes, PACKED, T.lanes)), 2), 0)
    return products, tl.sum(tl.reshape(sums, (ROWS, T.lanes)), 0)


@triton.jit
def csa_weight_gradients(
    dgates: tl.tensor,
    means: tl.tensor,
    summary: tl.tensor,
    dsummary: tl.tensor,
    dstencil: tl.tensor,
    conv3x3_weight: tl.tensor,
    conv3x3_bias: tl.tensor,
    gn_bias: tl.tensor,
    dsmall: tl.tensor,
    dconv3x3: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    strips: tl.tensor,
    blocks: tl.tensor,
    STRIP: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Nine programs share each sample's part: each takes one tap of the 3×3 weight, and a ninth of the lines.

    They write partial sums, in a fixed order and without atomics: `dconv3x3` is [B, parts·c·c·9], and `dsmall`
    [B·9, ...] holds the other five weights one after another.
    """
    C: tl.constexpr = T.channels
    G: tl.constexpr = T.channels // T.c
    ROWS: tl.constexpr = max(T.lines * 64 // T.lanes, 16 * max(16 // T.lanes, 1))
    tap, grid = tl.program_id(0) % 9, (tl.program_id(0) // 9).to(tl.int64)
    sample, part = grid // T.parts, (grid % T.parts).to(tl.int32)
    _, _, width, first_line = part_of(part, H, W, T)
    lane = tl.arange(0, T.lanes)
    is_lane = lane < T.c
    matrix, in_matrix = (part * T.c + lane[:, None]) * T.c + lane[None, :], is_lane[:, None] & is_lane[None, :]
    summary += grid * SUMMARY_ROWS * C
    dsummary += grid * SUMMARY_ROWS * C
    dsmall += (sample * 9 + tap) * T.parts * T.c * (T.c + 4)

    lines = (sample * (T.parts * H + W) + first_line) * C
    dweight, dbias = outer_sum(dgates + lines, means + lines, tap * ROWS, (H + width) * G, 9 * ROWS, ROWS, T)
    tl.store(dsmall + matrix, dweight, in_matrix)
    vectors = dsmall + T.parts * T.c * T.c + part * T.c + lane
    tl.store(vectors, dbias, is_lane)

    dtaps = tl.zeros((ROWS, T.lanes), tl.float32)
    dt_sum, dnorm_weight, dnorm_bias = dtaps, dtaps, dtaps
    partials = tl.cdiv(width, STRIP) * blocks
    for start in range(0, partials, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        dtaps += load_float(
            dstencil + ((grid * strips * blocks + row) * 9 + tap) * T.c + lane, (row < partials) & is_lane
        )
    for start in range(0, G, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        channel, counted = row * T.c + lane, (row < G) & is_lane & (tap == 0)  # terms that no tap owns go to the first
        total = load_float(dsummary + DT_SUM * C + channel, counted)
        dt_sum += total
        dnorm_weight += load_float(dsummary + D_GN_WEIGHT * C + channel, counted)
        dnorm_bias += total * load_float(summary + A2 * C + channel, counted)
    dtap, dt_total = tl.sum(dtaps, 0), tl.sum(dt_sum, 0)

    a1 = softmax_lanes(load_vector(gn_bias, part, T), T)
    dweight, dbias = outer_sum(dsummary + D_MEAN_X2 * C, summary + tap * C, 0, G, ROWS, ROWS, T)
    tl.store(dconv3x3 + (sample * T.parts * T.c * T.c + matrix) * 9 + tap, dweight + a1[:, None] * dtap, in_matrix)
    da1 = tl.sum(load_float(conv3x3_weight + matrix * 9 + tap, in_matrix) * dtap, 1)
    da1 += load_float(conv3x3_bias + part * T.c + lane, is_lane) * dt_total
    tl.store(vectors + T.parts * T.c, tl.where(tap == 0, dbias, 0.0) + a1 * dt_total, is_lane)
    tl.store(vectors + 2 * T.parts * T.c, tl.sum(dnorm_weight, 0), is_lane)
    tl.store(vectors + 3 * T.parts * T.c, tl.sum(dnorm_bias, 0) + a1 * (da1 - tl.sum(a1 * da1)), is_lane)
