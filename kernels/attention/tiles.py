"""Finding, loading and storing the rows of a sequence. Every attention kernel goes through these.

An operand is (tensor, batch stride, group stride, head stride, token stride, number of adjacent channels).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastfusion.kernels.common.rope import rotate

LOG2_E = tl.constexpr(1.4426950408889634)


class Job(NamedTuple):
    """What all the kernels of one call share. It is flat because nested tuples lose their names in Triton 3.6.

    None is a constant to the compiler, so an option that a call does not use leaves no trace in its kernels.
    """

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
    HEAD: tl.constexpr  # of q and k
    WIDTH: tl.constexpr  # the larger head size, padded to a tile
    ALIGN: tl.constexpr  # divides every stride, so that head sizes like 40 get wide loads too
    CAUSAL: tl.constexpr  # query i sees no key after i + `latest`
    MASK_QUERIES: tl.constexpr
    PRECISION: tl.constexpr
    PRESCALED: tl.constexpr  # RoPE also multiplies q by scale·log₂e, which spares a multiplication for every score
    HALVES: tl.constexpr  # RoPE pairs channel i with i + HEAD/2
    SINKS: tl.constexpr  # `betas` holds logarithms
    GROUPED: tl.constexpr  # `betas` has a value for each member, and not for each head
    earliest: int | None = None  # query i sees no key before i + `earliest`
    latest: int | None = None  # None for 0
    table_query: int | None = None  # the table's row for the first query; None for 0
    table_batch: int | None = None  # its rows for each sample, if they differ
    noise: Any = None  # dropout's seeds, or its flags
    threshold: int | None = None  # the least hash that is kept
    gain: float | None = None  # of the weights that are kept
    dscores: Any = None  # room for the gradient of every score, if the bias needs it
    bias: Any = None
    bias_batch: int | None = None
    bias_group: int | None = None
    bias_head: int | None = None
    bias_query: int | None = None
    bias_key: int | None = None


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
def _pointers(x: tl.tuple, job: Job, rows: Rows, WIDTH: tl.constexpr) -> tl.tensor:
    sequence = x[0] + tl.multiple_of(rows.batch * x[1] + rows.group * x[2] + rows.head * x[3], job.ALIGN)
    starts = sequence + tl.multiple_of(rows.token.to(tl.int64) * x[4], job.ALIGN)
    return starts[:, None] + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _cells(wanted: tl.tensor, WIDTH: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tensor:
    return wanted[:, None] & (tl.arange(0, WIDTH) < CHANNELS)[None, :]


@triton.jit
def load(x: tl.tuple, job: Job, rows: Rows) -> tl.tensor:
    """Absent rows are never read, so whatever they hold comes back as zeros."""
    return tl.load(_pointers(x, job, rows, job.WIDTH), _cells(rows.present, job.WIDTH, x[5]), 0.0)


@triton.jit
def store(x: tl.tuple, job: Job, rows: Rows, tile: tl.tensor) -> None:
    tl.store(_pointers(x, job, rows, job.WIDTH), tile.to(x[0].dtype.element_ty), _cells(rows.inside, job.WIDTH, x[5]))


@triton.jit
def load_pairs(x: tl.tuple, job: Job, rows: Rows) -> tl.tensor:
    """q or k, with the channels that RoPE pairs side by side. Their order does not change a score."""
    if job.HALVES:
        half, cells = _pointers(x, job, rows, job.WIDTH // 2), _cells(rows.present, job.WIDTH // 2, job.HEAD // 2)
        tile = tl.interleave(tl.load(half, cells, 0.0), tl.load(half + job.HEAD // 2, cells, 0.0))
    else:
        tile = load(x, job, rows)
    return tile


@triton.jit
def store_pairs(x: tl.tuple, job: Job, rows: Rows, tile: tl.tensor) -> None:
    if job.HALVES:
        half, cells = _pointers(x, job, rows, job.WIDTH // 2), _cells(rows.inside, job.WIDTH // 2, job.HEAD // 2)
        first, second = tl.split(tl.reshape(tile, (tile.shape[0], job.WIDTH // 2, 2)))
        tl.store(half, first, cells)
        tl.store(half + job.HEAD // 2, second, cells)
    else:
        store(x, job, rows, tile)


@triton.jit
def turn(
    job: Job, rows: Rows, tile: tl.tensor, SIGN: tl.constexpr, QUERIES: tl.constexpr, SCALED: tl.constexpr
) -> tl.tensor:
    """RoPE, or with SIGN = -1 its transpose, if the call has it."""
    if job.table is not None:
        position = rows.token
        if QUERIES and job.table_query is not None:
            position += job.table_query
        if job.table_batch is not None:
            position = rows.batch * job.table_batch + position
        turns = job.table + position[:, None] * job.HEAD + tl.arange(0, job.WIDTH)[None, :]
        turns = tl.load(turns, _cells(rows.inside, job.WIDTH, job.HEAD), 0.0, eviction_policy="evict_last")
        turned = rotate(tile, turns.to(tl.float32), SIGN)
        if SCALED and job.PRESCALED:
            turned *= job.scale * LOG2_E
        tile = turned.to(tile.dtype)
    return tile


@triton.jit
def load_turned(x: tl.tuple, job: Job, rows: Rows, QUERIES: tl.constexpr) -> tl.tensor:
    return turn(job, rows, load_pairs(x, job, rows), 1, QUERIES, QUERIES)


@triton.jit
def store_turned_back(x: tl.tuple, job: Job, rows: Rows, gradient: tl.tensor, QUERIES: tl.constexpr) -> None:
    """Store the gradient of q or k, given the product of ds with the other one's turned rows."""
    factor = 1 / LOG2_E if job.PRESCALED and not QUERIES else job.scale
    store_pairs(x, job, rows, turn(job, rows, (gradient * factor).to(x[0].dtype.element_ty), -1, QUERIES, False))
