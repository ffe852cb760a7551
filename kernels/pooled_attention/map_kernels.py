"""What comes before and after the scores' product: RoPE, and the activation with alpha and the prior."""

import triton
import triton.language as tl

from fastfusion.kernels.common.alignment import aligned
from fastfusion.kernels.common.rope import rotate


@triton.jit(do_not_specialize=["S"])
def rotate_heads(
    x: tl.tensor,
    strides: tl.tuple,
    bias: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    token_stride: tl.tensor,
    S: tl.tensor,
    L: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """x[B,S,L,H,D] -> [B,L,H,S,D] under RoPE, so that each head's features lie in one run for the products."""
    tiles = tl.cdiv(L * H * S, ROWS)
    batch = (tl.program_id(0) // tiles).to(tl.int64)
    row, lane = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :]
    segment, head, token = row % S, row // S % H, row // S // H
    inside = (token < L) & (lane < D)
    x += batch * aligned(strides[0], ALIGN) + segment.to(tl.int64) * aligned(strides[1], ALIGN)
    x += token.to(tl.int64) * aligned(strides[2], ALIGN) + head.to(tl.int64) * aligned(strides[3], ALIGN)
    values = tl.load(x + lane.to(tl.int64) * strides[4], inside, 0.0)
    if bias is not None:
        values = values.to(tl.float32) + tl.load(bias + head * D + lane, inside, 0.0).to(tl.float32)
    if table is not None:
        values = rotate(values, tl.load(table + token * D + lane, inside, 0.0), 1.0)
    out += (batch * L + token) * aligned(token_stride, ALIGN)
    tl.store(out + (head * S + segment) * D + lane, values, inside)


@triton.jit
def per_head(values: tl.tensor, head: tl.tensor, default: tl.tensor) -> tl.tensor:
    return default if values is None else tl.load(values + head).to(tl.float32)


@triton.jit
def activate(scores: tl.tensor, is_key: tl.tensor, beta: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The weights of each row and, for Softmax-β, 1 / (Σ exp(s) + β)."""
    if ACTIVATION == "softmax":
        scores = tl.where(is_key, scores, -float("inf"))
        log_beta = tl.where(beta > 0, tl.log(tl.maximum(beta, 1e-37)), -float("inf"))
        top = tl.maximum(tl.max(scores, 1, keep_dims=True), log_beta)
        weights, one = tl.exp(scores - top), tl.exp(tl.minimum(-top, 87.0))  # 0·exp(large) must stay 0
        inverse = tl.where(beta < 0, float("nan"), 1.0) / (tl.sum(weights, 1, keep_dims=True) + beta * one)
        return weights * inverse, one * inverse
    elif ACTIVATION == "tanh":  # noqa: RET505  Triton compiles what follows a return
        decay = tl.exp(-2 * tl.abs(scores))
        small = tl.where(tl.abs(scores) < 0.1, scores, 0.0)  # there 1 − decay cancels, and the series does not
        series = small * (1 - small * small * (1 / 3 - small * small * (2 / 15)))
        return tl.where(tl.abs(scores) < 0.1, series, tl.where(scores < 0, decay - 1, 1 - decay) / (1 + decay)), 0.0
    else:
        return tl.where(scores < 0, 0.0, scores), 0.0


@triton.jit
def map_from_scores(
    scores: tl.tensor,
    prior: tl.tensor,
    alpha: tl.tensor,
    betas: tl.tensor,
    map: tl.tensor,
    beta: tl.tensor,
    scale: tl.tensor,
    L: tl.tensor,
    padded_L: tl.tensor,
    H: tl.constexpr,
    ACTIVATION: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(L * H, ROWS)
    row, key = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, KEYS)[None, :]
    offsets = (tl.program_id(0) // tiles).to(tl.int64) * L * H * padded_L + (row * padded_L + key)
    head, inside = row % H, (row < L * H) & (key < padded_L)
    weights, _ = activate(
        scale * tl.load(scores + offsets, inside, 0.0), key < L, per_head(betas, head, beta), ACTIVATION
    )
    weights *= per_head(alpha, head, 1.0)
    if prior is not None:
        weights += tl.load(prior + (head * L + row // H) * L + key, inside & (key < L), 0.0).to(tl.float32)
    tl.store(map + offsets, weights, inside)


@triton.jit(do_not_specialize=["B"])
def score_gradients(
    dmap: tl.tensor,
    scores: tl.tensor,
    alpha: tl.tensor,
    betas: tl.tensor,
    dscores: tl.tensor,
    dprior: tl.tensor,
    dper_head: tl.tensor,
    beta: tl.tensor,
    scale: tl.tensor,
    B: tl.tensor,
    L: tl.tensor,
    padded_L: tl.tensor,
    H: tl.constexpr,
    ACTIVATION: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program owns one row of the map in every sample, so it sums the prior's gradient without atomics.

    `dscores` leaves out the scale, under which float16 could underflow. `dper_head` is [L,2,H]: alpha's, then beta's.
    """
    token, head, key = tl.program_id(0) // H, tl.program_id(0) % H, tl.arange(0, KEYS)[None, :]
    head_alpha, head_beta = per_head(alpha, head, 1.0), per_head(betas, head, beta)
    totals, dalpha = tl.zeros((ROWS, KEYS), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    dbeta = dalpha
    for start in range(0, B, ROWS):
        batch = start + tl.arange(0, ROWS)[:, None]
        offsets = (batch.to(tl.int64) * L * H + tl.program_id(0)) * padded_L + key
        inside = (batch < B) & (key < padded_L)
        incoming = tl.where(key < L, tl.load(dmap + offsets, inside, 0.0).to(tl.float32), 0.0)
        weights, inverse = activate(scale * tl.load(scores + offsets, inside, 0.0), key < L, head_beta, ACTIVATION)
        along = tl.sum(weights * incoming, 1, keep_dims=True)
        if ACTIVATION == "softmax":
            gradient = weights * (incoming - along)
        elif ACTIVATION == "tanh":
            gradient = (1 - weights * weights) * incoming
        else:
            gradient = tl.where(weights > 0, incoming, 0.0)
        tl.store(dscores + offsets, head_alpha * gradient, inside)
        totals += incoming
        dalpha += along
        dbeta -= head_alpha * along * inverse
    tl.store(dprior + (head * L + token) * L + key, tl.sum(totals, 0, keep_dims=True), key < L)
    tl.store(dper_head + token * 2 * H + head, tl.sum(dalpha))
    tl.store(dper_head + token * 2 * H + H + head, tl.sum(dbeta))
