"""Sequences of up to 160 tokens. One program keeps a sequence on chip, so each row is turned by RoPE once.

It holds SPAN rows, in chunks of CHUNK and a shorter last one: 150 tokens take 128 + 32. Both lengths must end
within the last chunk.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastfusion.kernels.attention import steps
from fastfusion.kernels.attention.call import Call, Operand
from fastfusion.kernels.attention.tiles import (
    Job,
    Rows,
    key_rows,
    load,
    load_turned,
    query_rows,
)
from fastfusion.kernels.runtime.launch import launch


@triton.jit
def _chunk(FIRST: tl.constexpr, SPAN: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return FIRST + tl.arange(0, CHUNK if FIRST + CHUNK <= SPAN else SPAN - FIRST)


@triton.jit
def _sequence(job: Job) -> tl.tuple:
    return tl.program_id(0) // job.members, tl.program_id(0) % job.members


@triton.jit
def _hold(
    job: Job, turned: tl.tuple, plain: tl.tuple, KEYS: tl.constexpr, SPAN: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """(tile of `turned`, tile of `plain`) for each chunk of the keys, or else of the queries."""
    batch, member = _sequence(job)
    held = ()  # type: tl.tuple
    for first in tl.static_range(0, SPAN, CHUNK):
        token = _chunk(first, SPAN, CHUNK)
        rows = key_rows(job, batch, member, token) if KEYS else query_rows(job, batch, member, token)
        held += ((load_turned(turned, job, rows, not KEYS), load(plain, job, rows)),)
    return held


@triton.jit
def _scores(
    job: Job, q: tl.tensor, k: tl.tensor, queries: Rows, FIRST: tl.constexpr, SPAN: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """The scores of the chunk that starts at FIRST, and its keys."""
    keys = key_rows(job, queries.batch, queries.member, _chunk(FIRST, SPAN, CHUNK))
    return steps.scores(job, q, k, queries, keys, job.CAUSAL or FIRST + CHUNK >= SPAN), keys


@triton.jit
def resident_forward(
    lse: tl.tensor,
    job: Job,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    SPAN: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    batch, member = _sequence(job)
    held = _hold(job, k, v, True, SPAN, CHUNK)
    for first in range(0, job.queries, BLOCK):
        queries = query_rows(job, batch, member, first + tl.arange(0, BLOCK))
        q_tile = load_turned(q, job, queries, True)
        state = steps.begin_softmax(job, queries)
        for i in tl.static_range(len(held)):
            s, chunk = _scores(job, q_tile, held[i][0], queries, i * CHUNK, SPAN, CHUNK)
            state = steps.attend(job, state, s, held[i][1], queries, chunk)
        steps.end_softmax(job, state, queries, out, lse)


@triton.jit
def resident_backward(
    lse: tl.tensor,
    job: Job,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    dout: tl.tuple,
    dq: tl.tuple,
    dk: tl.tuple,
    dv: tl.tuple,
    dbeta: tl.tensor,
    notes: tl.tensor,
    SPAN: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One pass holds the keys and one the queries. Each finishes its rows at once, so no sum outlives a block."""
    batch, member = _sequence(job)
    held = _hold(job, k, v, True, SPAN, CHUNK)
    # Addresses hoisted out of these loops would spill from the registers.
    for first in tl.range(0, job.queries, BLOCK, disable_licm=True):
        queries = query_rows(job, batch, member, first + tl.arange(0, BLOCK))
        do, level = load(dout, job, queries), steps.load_level(job, queries, lse)
        q_tile = load_turned(q, job, queries, True)
        delta, gradient = tl.zeros(level.shape, tl.float32), tl.zeros(q_tile.shape, tl.float32)
        row = ()  # type: tl.tuple
        for i in tl.static_range(len(held)):
            s, seen = _scores(job, q_tile, held[i][0], queries, i * CHUNK, SPAN, CHUNK)
            p = steps.weight(job, s, level[:, None])
            dp = steps.weight_gradients(job, do, held[i][1], queries, seen)
            delta += tl.sum(p * dp, 1)
            row += ((p, dp),)
        for i in tl.static_range(len(held)):
            gradient = steps.product(job, row[i][0] * (row[i][1] - delta[:, None]), held[i][0], gradient)
        steps.store_query_gradient(job, queries, gradient, level, delta, dq, dbeta, notes)

    tl.debug_barrier()  # other threads wrote the notes
    held = _hold(job, q, dout, False, SPAN, CHUNK)
    for first in tl.range(0, job.keys, BLOCK, disable_licm=True):
        keys = key_rows(job, batch, member, first + tl.arange(0, BLOCK))
        k_tile, v_tile = load_turned(k, job, keys, False), load(v, job, keys)
        sums = (tl.zeros(k_tile.shape, tl.float32), tl.zeros(k_tile.shape, tl.float32))
        for i in tl.static_range(len(held)):
            chunk = query_rows(job, batch, member, _chunk(i * CHUNK, SPAN, CHUNK))
            sums = steps.add_key_gradients(job, sums, k_tile, v_tile, held[i][0], held[i][1], keys, chunk, notes, True)
        steps.store_key_gradients(job, keys, sums, dk, dv)


def forward(call: Call, lse: Tensor, *operands: Operand) -> None:
    launch(resident_forward, (call.sequences,), lse, call.job, *operands, **call.plan.forward)


def backward(call: Call, lse: Tensor, dbeta: Tensor | None, *operands: Operand) -> None:
    q, k, v, _, *gradients = operands
    notes = steps.empty_notes(call, lse)
    launch(resident_backward, (call.sequences,), lse, call.job, q, k, v, *gradients, dbeta, notes, **call.plan.backward)
