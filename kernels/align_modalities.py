"""MCANet's fusion. A program owns a few steps of one sample, and passes once over their modalities.

At each step the *lead* is the first modality that is present, and the later present ones *follow* it.

Tiles are [steps, pieces, channels], with as many channels in a piece as one warp loads at once. Triton 3.6 then gives
each warp whole tokens, and sums over channels need no shared memory. Values per step are [steps, 1, 1].
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfusion.kernels.common.dense import contiguous
from fastfusion.kernels.runtime.launch import ceil_div, launch, power_of_two, scratch
from fastfusion.kernels.runtime.replay import replayed
from fastfusion.reference.align_modalities import LEAST_NORM as _LEAST_NORM

LEAST_NORM = tl.constexpr(_LEAST_NORM)
BLOCKS_AT_ONCE = tl.constexpr(64)


@triton.jit
def _own_steps(steps: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    blocks = tl.cdiv(steps, ROWS)
    step = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)[:, None, None]
    return (tl.program_id(0) // blocks).to(tl.int64), step.to(tl.int64), step < steps


@triton.jit
def _present(mask: tl.tensor, own: tl.tuple, n: tl.tensor, steps: tl.tensor, N: tl.constexpr) -> tl.tensor:
    batch, step, inside = own
    return inside if mask is None else tl.load(mask + (batch * N + n) * steps + step, inside, False)


@triton.jit
def _find_lead(mask: tl.tensor, own: tl.tuple, steps: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """Each step's lead, and whether it has one. A step without one names modality 0."""
    lead, found = tl.zeros(own[1].shape, tl.int64), _present(mask, own, 0, steps, N)
    if mask is not None:
        for n in tl.static_range(1, N):
            present = _present(mask, own, n, steps, N)
            lead = tl.where(present & ~found, n, lead)
            found |= present
    return lead, found


@triton.jit
def _tile(x: tl.tuple, own: tl.tuple, n: tl.tensor, wanted: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Pointers to modality n of x = (tensor, batch stride, modality stride, step stride), and their mask."""
    WIDTH: tl.constexpr = triton.next_power_of_2(C)
    PIECE: tl.constexpr = min(WIDTH, 32 * 128 // x[0].dtype.element_ty.primitive_bitwidth)
    channel = tl.arange(0, WIDTH // PIECE)[None, :, None] * PIECE + tl.arange(0, PIECE)[None, None, :]
    return x[0] + (own[0] * x[1] + tl.cast(n, tl.int64) * x[2] + own[1] * x[3]) + channel, wanted & (channel < C)


@triton.jit
def _load(x: tl.tuple, own: tl.tuple, n: tl.tensor, wanted: tl.tensor, C: tl.constexpr) -> tl.tensor:
    pointers, cells = _tile(x, own, n, wanted, C)
    return tl.load(pointers, cells, 0.0).to(tl.float32)


@triton.jit
def _store(x: tl.tuple, own: tl.tuple, n: tl.tensor, wanted: tl.tensor, tile: tl.tensor, C: tl.constexpr) -> None:
    pointers, cells = _tile(x, own, n, wanted, C)
    tl.store(pointers, tile, cells)


@triton.jit
def _follower(
    x: tl.tuple,
    mask: tl.tensor,
    own: tl.tuple,
    lead: tl.tensor,
    n: tl.constexpr,
    steps: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Where modality n follows the lead, and its tokens there."""
    follows = _present(mask, own, n, steps, N) & (lead < n)
    return follows, _load(x, own, n, follows, C)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(a * b, (a.shape[0], a.shape[1] * a.shape[2])), 1)[:, None, None]


@triton.jit
def _inverse_norm(tile: tl.tensor) -> tl.tuple:
    """1 / norm, and the factor that the norm's own gradient brings: 1 / norm², or 0 where the norm is clamped."""
    norm = tl.sqrt(_dot(tile, tile))
    inverse = 1 / tl.where(norm < LEAST_NORM, LEAST_NORM, norm)
    return inverse, tl.where(norm < LEAST_NORM, 0.0, inverse * inverse)


@triton.jit(do_not_specialize=["steps"])
def align_forward(
    means: tl.tensor,
    pairs: tl.tensor,
    x: tl.tuple,
    mask: tl.tensor,
    fused: tl.tuple,
    steps: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`means` and `pairs` are [program, N-1]: the mean cosine over this program's paired steps, and their number."""
    own = _own_steps(steps, ROWS)
    lead, found = _find_lead(mask, own, steps, N)
    main = _load(x, own, lead, found, C)
    main_inverse, _ = _inverse_norm(main)
    total = main
    pair = tl.arange(0, triton.next_power_of_2(N))[None, :, None]
    cosines = tl.zeros((ROWS, pair.shape[1], 1), tl.float32)
    paired = tl.zeros_like(cosines)
    for n in tl.static_range(1, N):
        follows, other = _follower(x, mask, own, lead, n, steps, N, C)
        cos = _dot(main, other) * main_inverse * _inverse_norm(other)[0]
        total += tl.sigmoid(cos) * other
        counts = (pair == n - 1) & follows & (lead == 0)
        cosines, paired = tl.where(counts, cos, cosines), tl.where(counts, 1.0, paired)
    _store(fused, own, 0, own[2], total, C)

    at, count = tl.program_id(0).to(tl.int64) * (N - 1) + pair, tl.sum(paired, 0, keep_dims=True)
    tl.store(means + at, tl.sum(cosines, 0, keep_dims=True) / tl.maximum(count, 1.0), pair < N - 1)
    tl.store(pairs + at, count, pair < N - 1)


@triton.jit(do_not_specialize=["blocks"])
def align_means(
    block_means: tl.tensor,
    block_pairs: tl.tensor,
    means: tl.tensor,
    pairs: tl.tensor,
    blocks: tl.tensor,
    N: tl.constexpr,
) -> None:
    """Joins the results of the `blocks` programs that shared a sample."""
    batch, pair = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(N))
    sums = tl.zeros((BLOCKS_AT_ONCE, pair.shape[0]), tl.float32)
    counts = tl.zeros_like(sums)
    for first in range(0, blocks, BLOCKS_AT_ONCE):
        block = first + tl.arange(0, BLOCKS_AT_ONCE)[:, None]
        at, inside = (batch * blocks + block) * (N - 1) + pair[None, :], (block < blocks) & (pair < N - 1)[None, :]
        count = tl.load(block_pairs + at, inside, 0.0)
        sums += count * tl.load(block_means + at, inside, 0.0)
        counts += count
    total = tl.sum(counts, 0)
    tl.store(means + batch * (N - 1) + pair, tl.sum(sums, 0) / tl.maximum(total, 1.0), pair < N - 1)
    tl.store(pairs + batch * (N - 1) + pair, total, pair < N - 1)


@triton.jit(do_not_specialize=["steps"])
def align_backward(
    pairs: tl.tensor,
    dsimilarity: tl.tensor,
    x: tl.tuple,
    mask: tl.tensor,
    dfused: tl.tuple,
    dx: tl.tuple,
    steps: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    own = _own_steps(steps, ROWS)
    batch, _, inside = own
    lead, found = _find_lead(mask, own, steps, N)
    main = _load(x, own, lead, found, C)
    incoming = tl.zeros_like(main) if dfused is None else _load(dfused, own, 0, found, C)
    if N > 1:
        upcoming = _follower(x, mask, own, lead, 1, steps, N, C)
    main_inverse, main_shrink = _inverse_norm(main)
    dmain = incoming
    for n in tl.static_range(1, N):
        follows, other = upcoming
        if n + 1 < N:  # the compiler would not move this load above the store below
            upcoming = _follower(x, mask, own, lead, n + 1, steps, N, C)
        other_inverse, other_shrink = _inverse_norm(other)
        cos = _dot(main, other) * main_inverse * other_inverse
        gate = tl.sigmoid(cos)

        dcos = _dot(incoming, other) * gate * (1 - gate)
        if dsimilarity is not None:
            at = batch * (N - 1) + n - 1
            dmean = tl.load(dsimilarity + at) / tl.maximum(tl.load(pairs + at), 1.0)
            dcos += tl.where(follows & (lead == 0), dmean, 0.0)
        across, along = dcos * main_inverse * other_inverse, dcos * cos
        dother = gate * incoming + across * main - along * other_shrink * other
        _store(dx, own, n, inside & (lead != n), tl.where(follows, dother, 0.0), C)
        dmain += across * other - along * main_shrink * main
    _store(dx, own, lead, inside, dmain, C)
    if mask is not None:
        _store(dx, own, 0, inside & (lead != 0), tl.zeros_like(main), C)


@cache
def _settings(modalities: int, steps: int, channels: int, backward: bool) -> dict[str, Any]:
    width = power_of_two(channels)
    rows = max(min((1024 if backward else 4096) // width, 8 if steps <= 8 else 64), 1)
    return {"N": modalities, "C": channels, "ROWS": rows, "num_warps": min(max(rows * width // 512, 1), 16)}


def _operand(x: Tensor) -> tuple[Any, ...]:
    """[B,N,T,C] or [B,T,C] with its strides, and with adjacent channels."""
    x = x if x.stride(-1) == 1 else x.contiguous()
    strides = x.stride()
    return x, strides[0], strides[1] if len(strides) == 4 else 0, strides[-2]


@replayed
def forward(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    batch, modalities, steps, channels = x.shape
    settings = _settings(modalities, steps, channels, False)
    blocks = ceil_div(steps, settings["ROWS"])
    fused = x.new_empty((batch, steps, channels))
    means, pairs = (scratch(x.new_empty((batch * blocks, modalities - 1), dtype=torch.float32)) for _ in range(2))
    tensors = (_operand(x), *contiguous(mask), _operand(fused))
    launch(align_forward, (batch * blocks,), means, pairs, *tensors, steps, **settings)
    if blocks == 1:
        return fused, means, pairs
    joined = [means.new_empty((batch, modalities - 1)) for _ in range(2)]
    launch(align_means, (batch,), means, pairs, *joined, blocks, modalities)
    return fused, joined[0], joined[1]


@replayed
def backward(
    x: Tensor, mask: Tensor | None, pairs: Tensor, dfused: Tensor | None, dsimilarity: Tensor | None
) -> Tensor:
    batch, modalities, steps, channels = x.shape
    settings = _settings(modalities, steps, channels, True)
    dx = x.new_empty(x.shape)
    grid = (batch * ceil_div(steps, settings["ROWS"]),)
    tensors = (_operand(x), *contiguous(mask), None if dfused is None else _operand(dfused), _operand(dx))
    launch(align_backward, grid, pairs.contiguous(), *contiguous(dsimilarity), *tensors, steps, **settings)
    return dx
