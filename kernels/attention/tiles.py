"""Finding, loading and storing the rows of a sequence. Every attention kernel goes through these.

An operand is the tuple (tensor, batch stride, group stride, head stride, token stride), with adjacent channels.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastfusion.kernels.common.rope import rotate

LOG2_E = tl.constexpr(1.4426950408889634)


class Job(NamedTuple):
    """What all the kernels of one call share. It is flat because nested tuples lose their names in Triton 3.6."""

    table: Any  # RoPE's cosines and sines, or None
    mask: Any  # or None
    betas: Any  # β for each head, or None for `beta`
    mask_batch: int
    mask_group: int
    mask_token: int
    beta: float
    scale: float
    members: int  # sequences in a sample: groups × heads
    heads: int
    queries: int
    keys: int
    HEAD: tl.constexpr
    WIDTH: tl.constexpr  # HEAD, padded to a tile
    ALIGN: tl.constexpr  # divides every stride, so that head sizes like 40 get wide loads too
    CAUSAL: tl.constexpr
    MASK_QUERIES: tl.constexpr
    PRECISION: tl.constexpr
    PRESCALED: tl.constexpr  # RoPE also multiplies q by scale·log₂e, which spares a multiplication for every score


class Rows(NamedTuple):
    """The rows of a tile. `member` and `head` are vectors where the tile holds several sequences."""

    batch: tl.tensor
    member: tl.tensor
    group: tl.tensor
    head: tl.tensor
    token: tl.tensor
    inside: tl.tensor
    present: tl.tensor  # inside, and not masked


@triton.jit
def rows_of(
    job: Job, batch: tl.tensor, member: tl.tensor, token: tl.tensor, length: tl.tensor, MASKED: tl.constexpr
) -> Rows:
    batch = batch.to(tl.int64)
    group, head = (member // job.heads).to(tl.int64), (member % job.heads).to(tl.int64)
    inside = token < length
    present = inside
    if job.mask is not None and MASKED:
        flags = job.mask + batch * job.mask_batch + group * job.mask_group + token.to(tl.int64) * job.mask_token
        present = tl.load(flags, inside, 0) != 0
    return Rows(batch, member, group, head, token, inside, present)


@triton.jit
def query_rows(job: Job, batch: tl.tensor, member: tl.tensor, token: tl.tensor) -> Rows:
    return rows_of(job, batch, member, token, job.queries, job.MASK_QUERIES)


@triton.jit
def key_rows(job: Job, batch: tl.tensor, member: tl.tensor, token: tl.tensor) -> Rows:
    return rows_of(job, batch, member, token, job.keys, True)


@triton.jit
def row_index(job: Job, rows: Rows, pitch: tl.tensor) -> tl.tensor:
    """Offsets into one number for each row, kept as [batch, member, pitch]."""
    return (rows.batch * job.members + rows.member) * pitch + rows.token


@triton.jit
def _pointers(x: tl.tuple, job: Job, rows: Rows) -> tl.tensor:
    sequence = x[0] + tl.multiple_of(rows.batch * x[1] + rows.group * x[2] + rows.head * x[3], job.ALIGN)
    starts = sequence + tl.multiple_of(rows.token.to(tl.int64) * x[4], job.ALIGN)
    return starts[:, None] + tl.arange(0, job.WIDTH)[None, :]


@triton.jit
def _cells(job: Job, wanted: tl.tensor) -> tl.tensor:
    return wanted[:, None] & (tl.arange(0, job.WIDTH) < job.HEAD)[None, :]


@triton.jit
def load(x: tl.tuple, job: Job, rows: Rows) -> tl.tensor:
    """Absent rows are never read, so whatever they hold comes back as zeros."""
    return tl.load(_pointers(x, job, rows), _cells(job, rows.present), 0.0)


@triton.jit
def store(x: tl.tuple, job: Job, rows: Rows, tile: tl.tensor) -> None:
    tl.store(_pointers(x, job, rows), tile.to(x[0].dtype.element_ty), _cells(job, rows.inside))


@triton.jit
def turn(job: Job, rows: Rows, tile: tl.tensor, SIGN: tl.constexpr, QUERIES: tl.constexpr) -> tl.tensor:
    """RoPE, or with SIGN = -1 its transpose, if the call has it."""
    if job.table is not None:
        turns = job.table + rows.token[:, None] * job.HEAD + tl.arange(0, job.WIDTH)[None, :]
        turns = tl.load(turns, _cells(job, rows.inside), 0.0, eviction_policy="evict_last")
        turned = rotate(tile, turns.to(tl.float32), SIGN)
        if QUERIES and job.PRESCALED:
            turned *= job.scale * LOG2_E
        tile = turned.to(tile.dtype)
    return tile


@triton.jit
def load_turned(x: tl.tuple, job: Job, rows: Rows, QUERIES: tl.constexpr) -> tl.tensor:
    return turn(job, rows, load(x, job, rows), 1, QUERIES)


@triton.jit
def store_turned_back(x: tl.tuple, job: Job, rows: Rows, gradient: tl.tensor, QUERIES: tl.constexpr) -> None:
    """Store the gradient of q or k, given the product of ds with the other one's turned rows."""
    factor = 1 / LOG2_E if job.PRESCALED and not QUERIES else job.scale
    store(x, job, rows, turn(job, rows, (gradient * factor).to(x[0].dtype.element_ty), -1, False))
