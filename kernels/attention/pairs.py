"""What a call may ask for each pair of a query and a key: a band of visible keys, a bias, and dropout.

A tile is [queries, keys], or with BY_KEY [keys, queries]. Without its option, each function here does nothing.
"""

import triton
import triton.language as tl

from fastfusion.kernels.attention.tiles import LOG2_E, Job, Rows, row_index

LOWEST = tl.constexpr(-1e30)  # a finite bias is raised to it, and so stays finite in the unit of the scores


@triton.jit
def _spread(of_queries: tl.tensor, of_keys: tl.tensor, BY_KEY: tl.constexpr) -> tl.tuple:
    """Two vectors, each along its axis of the tile."""
    return (of_queries[None, :], of_keys[:, None]) if BY_KEY else (of_queries[:, None], of_keys[None, :])


@triton.jit
def _cells(rows: tl.tensor, columns: tl.tensor, queries: Rows, keys: Rows, BY_KEY: tl.constexpr) -> tl.tuple:
    """The tile's pointers, from those of its queries' rows and its keys' offsets, and which of them exist."""
    rows, columns = _spread(rows, columns, BY_KEY)
    query_inside, key_inside = _spread(queries.inside, keys.inside, BY_KEY)
    return rows + columns, query_inside & key_inside


@triton.jit
def _dense_cells(x: tl.tensor, job: Job, queries: Rows, keys: Rows, BY_KEY: tl.constexpr) -> tl.tuple:
    return _cells(x + row_index(job, queries, job.queries) * job.keys, keys.token, queries, keys, BY_KEY)


@triton.jit
def last_key(job: Job, query: tl.tensor) -> tl.tensor:
    """The last that a query sees in a CAUSAL call."""
    return query if job.latest is None else query + job.latest


@triton.jit
def first_query(job: Job, key: tl.tensor) -> tl.tensor:
    """The first that sees a key in a CAUSAL call."""
    return key if job.latest is None else tl.maximum(key - job.latest, 0)


@triton.jit
def in_band(
    job: Job, s: tl.tensor, queries: Rows, keys: Rows, AT_EDGE: tl.constexpr, BY_KEY: tl.constexpr
) -> tl.tensor:
    """The scores, with -inf outside the band. A tile that is not AT_EDGE has no key after a query's last."""
    if AT_EDGE and job.CAUSAL:
        if BY_KEY:
            s = tl.where(keys.token[:, None] <= last_key(job, queries.token)[None, :], s, -float("inf"))
        else:
            s = tl.where(keys.token[None, :] <= last_key(job, queries.token)[:, None], s, -float("inf"))
    if job.earliest is not None:
        first, key = _spread(queries.token + job.earliest, keys.token, BY_KEY)
        s = tl.where(key >= first, s, -float("inf"))
    return s


@triton.jit
def biased(job: Job, s: tl.tensor, queries: Rows, keys: Rows, BY_KEY: tl.constexpr) -> tl.tensor:
    if job.bias is not None:
        rows = job.bias + queries.batch * job.bias_batch + queries.group * job.bias_group + queries.head * job.bias_head
        rows += queries.token.to(tl.int64) * job.bias_query
        pointers, inside = _cells(rows, keys.token.to(tl.int64) * job.bias_key, queries, keys, BY_KEY)
        bias = tl.load(pointers, inside, 0.0).to(tl.float32)
        bias = tl.where((bias < LOWEST) & (bias > -float("inf")), LOWEST, bias)
        # An addition might be folded into the product in one pass and not in the other, and round differently.
        s = tl.fma(bias, tl.zeros_like(bias) + (LOG2_E if job.PRESCALED else 1 / job.scale), s)
    return s


@triton.jit
def store_score_gradients(job: Job, ds: tl.tensor, queries: Rows, keys: Rows, BY_KEY: tl.constexpr) -> None:
    if job.dscores is not None:
        pointers, inside = _dense_cells(job.dscores, job, queries, keys, BY_KEY)
        if len(queries.member.shape):  # the tile is shared
            inside &= queries.member[:, None] == keys.member[None, :]
        _, present = _spread(queries.present, keys.present, BY_KEY)
        tl.store(pointers, tl.where(present, ds, 0.0), inside)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """As in reference/dropout.py."""
    x = x.to(tl.uint32)
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def dropped(job: Job, x: tl.tensor, queries: Rows, keys: Rows, BY_KEY: tl.constexpr) -> tl.tensor:
    """Dropout of the weights, or of their gradients."""
    if job.noise is not None:
        if job.noise.dtype.element_ty == tl.int32:
            rows = _mix(row_index(job, queries, job.queries) + tl.load(job.noise))
            rows, columns = _spread(rows, _mix(keys.token.to(tl.int64) + tl.load(job.noise + 1)), BY_KEY)
            kept = (_mix(rows + columns) >> 8).to(tl.int32) >= job.threshold
        else:
            pointers, inside = _dense_cells(job.noise, job, queries, keys, BY_KEY)
            kept = tl.load(pointers, inside, 0) != 0
        x *= tl.where(kept, job.gain, 0.0)
    return x
