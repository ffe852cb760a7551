"""Sequences of any length, in the manner of FlashAttention-2 (Dao, 2023).

A program owns BLOCK rows and streams the other side past them, CHUNK rows at a time. Streamed rows are turned by
RoPE beforehand, because turning them here would repeat that work in every program. The backward pass is two kernels,
one for each side, so it needs no atomics and repeats bit for bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfusion.kernels.attention import pairs, steps
from fastfusion.kernels.attention.call import Call, Operand
from fastfusion.kernels.attention.steps import product
from fastfusion.kernels.attention.tiles import (
    Job,
    key_rows,
    load,
    load_turned,
    query_rows,
    rows_of,
    store,
    store_pairs,
    turn,
)
from fastfusion.kernels.runtime.launch import ceil_div, launch, scratch

ROWS_AT_ONCE = 32  # in the passes that only move rows


@triton.jit
def block_of(job: Job, length: tl.tensor, BLOCK: tl.constexpr, LAST_FIRST: tl.constexpr) -> tl.tuple:
    """(batch, member, first row). A sequence's programs are neighbours, so they share what they stream in L2."""
    blocks = tl.cdiv(length, BLOCK)
    sequence, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    if LAST_FIRST:  # under a causal mask the last queries have the most work
        block = blocks - 1 - block
    return sequence // job.members, sequence % job.members, block * BLOCK


@triton.jit
def _key_bounds(job: Job, first: tl.tensor, BLOCK: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    """Where the keys begin, where they begin to meet their end or the diagonal, and where they end."""
    if job.CAUSAL:
        edge = tl.minimum(job.keys, pairs.last_key(job, first))
        end = tl.minimum(job.keys, pairs.last_key(job, first + BLOCK))
    else:
        edge, end = job.keys, job.keys
    start = 0 if job.earliest is None else tl.maximum(first + job.earliest, 0) // CHUNK * CHUNK
    if job.earliest is not None or job.latest is not None:
        edge = tl.maximum(edge, start)
    return start, edge // CHUNK * CHUNK, end


@triton.jit(do_not_specialize=["length"])
def turn_rows(
    _: tl.tensor,
    job: Job,
    x: tl.tuple,
    y: tl.tuple,
    length: tl.tensor,
    SIGN: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """y = RoPE of x, or its transpose; a plain copy for SIGN = 0. Turned rows have their pairs side by side."""
    batch, member, first = block_of(job, length, BLOCK, False)
    rows = rows_of(job, batch, member, first + tl.arange(0, BLOCK), length, False)
    if SIGN == 0:
        store(y, job, rows, load(x, job, rows))
    elif SIGN == 1:
        store(y, job, rows, load_turned(x, job, rows, QUERIES))
    else:
        store_pairs(y, job, rows, turn(job, rows, load(x, job, rows), SIGN, QUERIES, QUERIES))


@triton.jit
def streamed_forward(
    lse: tl.tensor,
    job: Job,
    q: tl.tuple,
    turned_k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    TURNED: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    batch, member, first = block_of(job, job.queries, BLOCK, job.CAUSAL)
    queries = query_rows(job, batch, member, first + tl.arange(0, BLOCK))
    q_tile = load(q, job, queries) if TURNED else load_turned(q, job, queries, True)
    state = steps.begin_softmax(job, queries)
    bounds = _key_bounds(job, first, BLOCK, CHUNK)
    for at_edge in tl.static_range(2):
        for start in tl.range(bounds[at_edge], bounds[at_edge + 1], CHUNK):
            keys = key_rows(job, batch, member, start + tl.arange(0, CHUNK))
            s = steps.scores(job, q_tile, load(turned_k, job, keys), queries, keys, at_edge)
            state = steps.attend(job, state, s, load(v, job, keys), queries, keys)
    steps.end_softmax(job, state, queries, out, lse)


@triton.jit
def streamed_query_gradient(
    lse: tl.tensor,
    job: Job,
    turned_q: tl.tuple,
    turned_k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    dout: tl.tuple,
    dq: tl.tuple,
    dbeta: tl.tensor,
    notes: tl.tensor,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """delta is known only after the last key, so the loop uses an estimate, and dq is corrected at the end.

    The estimate is dout · out, which is delta but for the output's rounding. Left uncorrected, that rounding would
    swamp the gradients wherever dp is nearly constant along a row.
    """
    row = tl.arange(0, BLOCK)
    batch, member, first = block_of(job, job.queries, BLOCK, job.CAUSAL)
    queries = query_rows(job, batch, member, first + row)
    q_tile, do, level = load(turned_q, job, queries), load(dout, job, queries), steps.load_level(job, queries, lse)
    # Summed just as dp is, so that the two cancel exactly where one key has all the weight.
    estimate = tl.sum(tl.where(row[:, None] == row[None, :], product(job, do, load(out, job, queries).T), 0.0), 1)

    delta, gradient = tl.zeros_like(estimate), tl.zeros(q_tile.shape, tl.float32)
    mean_key = tl.zeros_like(gradient)
    bounds = _key_bounds(job, first, BLOCK, CHUNK)
    for at_edge in tl.static_range(2):
        for start in tl.range(bounds[at_edge], bounds[at_edge + 1], CHUNK):
            keys = key_rows(job, batch, member, start + tl.arange(0, CHUNK))
            k_tile = load(turned_k, job, keys)
            p = steps.weight(job, steps.scores(job, q_tile, k_tile, queries, keys, at_edge), level[:, None])
            dp = steps.weight_gradients(job, do, load(v, job, keys), queries, keys)
            delta += tl.sum(p * dp, 1)
            gradient = product(job, p * (dp - estimate[:, None]), k_tile, gradient)
            mean_key = product(job, p, k_tile, mean_key)
    gradient += (estimate - delta)[:, None] * mean_key
    steps.store_query_gradient(job, queries, gradient, level, delta, dq, dbeta, notes)


@triton.jit
def streamed_key_gradients(
    notes: tl.tensor,
    job: Job,
    turned_q: tl.tuple,
    turned_k: tl.tuple,
    v: tl.tuple,
    dout: tl.tuple,
    dk: tl.tuple,
    dv: tl.tuple,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """CHUNK must divide the BLOCK of `streamed_query_gradient`, which wrote the notes."""
    batch, member, first = block_of(job, job.keys, BLOCK, False)
    keys = key_rows(job, batch, member, first + tl.arange(0, BLOCK))
    k_tile, v_tile = load(turned_k, job, keys), load(v, job, keys)
    sums = (tl.zeros((BLOCK, job.WIDTH), tl.float32), tl.zeros((BLOCK, job.WIDTH), tl.float32))
    past_diagonal = tl.cdiv(pairs.first_query(job, first + BLOCK), CHUNK) * CHUNK if job.CAUSAL else 0
    end = job.queries if job.earliest is None else tl.minimum(first + BLOCK - job.earliest, job.queries)
    bounds = (pairs.first_query(job, first) // CHUNK * CHUNK, tl.minimum(past_diagonal, end), end)
    for part in tl.static_range(0 if job.CAUSAL else 1, 2):
        for start in tl.range(past_diagonal if part else bounds[0], bounds[part + 1], CHUNK):
            queries = query_rows(job, batch, member, start + tl.arange(0, CHUNK))
            q_tile, do = load(turned_q, job, queries), load(dout, job, queries)
            sums = steps.add_key_gradients(job, sums, k_tile, v_tile, q_tile, do, keys, queries, notes, part == 0)
    steps.store_key_gradients(job, keys, sums, dk, dv)


def turn_into(call: Call, x: Operand, y: Operand, sign: int, queries: bool) -> None:
    length = call.job.queries if queries else call.job.keys
    grid = (call.sequences * ceil_div(length, ROWS_AT_ONCE),)
    launch(turn_rows, grid, x[0], call.job, x, y, length, SIGN=sign, QUERIES=queries, BLOCK=ROWS_AT_ONCE)


def turned(call: Call, x: Operand, queries: bool) -> Operand:
    """A copy of q or k turned by RoPE, or x itself in a call without RoPE."""
    if call.job.table is None:
        return x
    y = call.operand(scratch(torch.empty_like(x[0], memory_format=torch.contiguous_format)))
    turn_into(call, x, y, 1, queries)
    return y


def forward(call: Call, lse: Tensor, q: Operand, k: Operand, v: Operand, out: Operand) -> None:
    job, settings = call.job, call.plan.forward
    grid = (call.sequences * ceil_div(job.queries, settings["BLOCK"]),)
    # Triton sums a product of turned rows in another order. In float32 the scores must match the backward pass's.
    beforehand = q[0].dtype == torch.float32
    q = turned(call, q, queries=True) if beforehand else q
    launch(streamed_forward, grid, lse, job, q, turned(call, k, queries=False), v, out, beforehand, **settings)


def backward(call: Call, lse: Tensor, dbeta: Tensor | None, *operands: Operand) -> None:
    job, settings = call.job, call.plan.backward
    q, k, v, out, dout, dq, dk, dv = operands
    q, k, notes = turned(call, q, queries=True), turned(call, k, queries=False), steps.empty_notes(call, lse)
    grid = (call.sequences * ceil_div(job.queries, settings["BLOCK"]),)
    launch(streamed_query_gradient, grid, lse, job, q, k, v, out, dout, dq, dbeta, notes, **settings)
    grid = (call.sequences * ceil_div(job.keys, settings["BLOCK"]),)
    launch(streamed_key_gradients, grid, notes, job, q, k, v, dout, dk, dv, **settings)
