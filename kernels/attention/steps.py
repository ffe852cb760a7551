"""The arithmetic of Softmax-β attention on one tile of queries and one of keys.

A score is the bare product of two rows. The running maximum and the saved log-sum-exp are in the same unit, and only
their differences are scaled, so a weight comes out the same in both passes however large the scores are.

Going backward, with p the weights: dp = dout · v, delta = Σ p·dp over a row, and ds = p · (dp − delta).
"""

import triton
import triton.language as tl
from torch import Tensor

from fastfusion.kernels.attention import pairs
from fastfusion.kernels.attention.call import Call
from fastfusion.kernels.attention.tiles import LOG2_E, Job, Rows, row_index, store, store_turned_back
from fastfusion.kernels.runtime.launch import ceil_div, scratch

HUGE = tl.constexpr(1e37)  # stands in for infinity, so that a row with no key never computes inf − inf


@triton.jit
def product(job: Job, a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, total, input_precision=job.PRECISION)


@triton.jit
def to_log2(job: Job, x: tl.tensor) -> tl.tensor:
    """From the unit of the scores to a power of two."""
    return x if job.PRESCALED else x * (job.scale * LOG2_E)


@triton.jit
def from_log2(job: Job, x: tl.tensor) -> tl.tensor:
    return x if job.PRESCALED else x * (1 / (job.scale * LOG2_E))


@triton.jit
def level_of(job: Job, top: tl.tensor, total: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A row's log-sum-exp, from its maximum and its sum of weights.

    A bias such as -1e9 on a whole row would swallow the sum's logarithm even in float64. So with a bias, the 64 bits
    hold the two float32 terms side by side.
    """
    if job.bias is None:
        level = top.to(DTYPE) + from_log2(job, tl.log2(total))
    else:
        high, low = top.to(tl.uint32, bitcast=True), tl.log2(total).to(tl.uint32, bitcast=True)
        level = (high.to(tl.uint64) << 32 | low.to(tl.uint64)).to(DTYPE, bitcast=True)
    return level


@triton.jit
def weight(job: Job, score: tl.tensor, level: tl.tensor) -> tl.tensor:
    if level.dtype == tl.float64 and job.bias is not None:
        bits = level.to(tl.uint64, bitcast=True)
        high, low = (bits >> 32).to(tl.uint32), bits.to(tl.uint32)
        exponent = to_log2(job, score - high.to(tl.float32, bitcast=True)) - low.to(tl.float32, bitcast=True)
    elif level.dtype == tl.float64:  # as two float32 parts, since most GPUs are slow in float64
        coarse = level.to(tl.float32)
        exponent = to_log2(job, score - coarse) - to_log2(job, (level - coarse).to(tl.float32))
    else:
        exponent = to_log2(job, score - level)
    return tl.exp2(exponent)


@triton.jit
def scores(job: Job, q: tl.tensor, k: tl.tensor, queries: Rows, keys: Rows, AT_EDGE: tl.constexpr) -> tl.tensor:
    """[queries, keys], -inf where hidden. A tile that is not AT_EDGE is inside the keys and below the diagonal."""
    s = pairs.biased(job, product(job, q, k.T), queries, keys, False)
    if AT_EDGE or job.mask is not None:
        s = tl.where(keys.present[None, :], s, -float("inf"))
    return pairs.in_band(job, s, queries, keys, AT_EDGE, False)


@triton.jit
def weight_gradients(job: Job, do: tl.tensor, v: tl.tensor, queries: Rows, keys: Rows) -> tl.tensor:
    """dp, as [queries, keys]."""
    return pairs.dropped(job, product(job, do, v.T), queries, keys, False)


@triton.jit
def _load_betas(job: Job, queries: Rows) -> tl.tensor:
    return tl.load(job.betas + (queries.member % job.members if job.GROUPED else queries.head)).to(tl.float32)


@triton.jit
def begin_softmax(job: Job, queries: Rows) -> tl.tuple:
    """(maximum, sum of weights, sum of weighted values) after β, which is one more key with a zero value."""
    beta = tl.zeros(queries.token.shape, tl.float32)
    if job.betas is None:
        beta += job.beta
    else:
        beta += _load_betas(job, queries)
    absent = beta < pairs.LOWEST if job.SINKS else beta == 0
    top = tl.where(absent, -HUGE, from_log2(job, beta * LOG2_E if job.SINKS else tl.log2(tl.where(absent, 1.0, beta))))
    return top, tl.where(absent, 0.0, 1.0), tl.zeros((queries.token.shape[0], job.WIDTH), tl.float32)


@triton.jit
def attend(job: Job, state: tl.tuple, s: tl.tensor, v: tl.tensor, queries: Rows, keys: Rows) -> tl.tuple:
    top, total, mixed = state
    new_top = tl.maximum(top, tl.max(s, 1))
    p, fade = weight(job, s, new_top[:, None]), weight(job, top, new_top)
    total = total * fade + tl.sum(p, 1)
    return new_top, total, product(job, pairs.dropped(job, p, queries, keys, False), v, mixed * fade[:, None])


@triton.jit
def end_softmax(job: Job, state: tl.tuple, queries: Rows, out: tl.tuple, lse: tl.tensor) -> None:
    """A row that is absent or sees nothing gets zeros, and a huge lse, which makes all its gradients zero."""
    top, total, mixed = state
    live = queries.present & (total != 0)
    total = tl.where(live, total, 1.0)
    store(out, job, queries, mixed * tl.where(live, 1 / total, 0.0)[:, None])
    level = level_of(job, tl.where(live, top, HUGE), total, lse.dtype.element_ty)
    tl.store(lse + row_index(job, queries, job.queries), level, queries.inside)


@triton.jit
def load_level(job: Job, queries: Rows, lse: tl.tensor) -> tl.tensor:
    """A row past the end has zeros for dout, so any finite weights will do for it."""
    return tl.load(lse + row_index(job, queries, job.queries), queries.inside, HUGE if job.bias is None else 0.0)


def empty_notes(call: Call, lse: Tensor) -> Tensor:
    """Room for each query's lse and delta, padded to whole tiles so that reading them takes no mask."""
    return scratch(lse.new_empty((call.sequences, ceil_div(call.job.queries, 128) * 128, 2)))


@triton.jit
def _notes(job: Job, queries: Rows, notes: tl.tensor) -> tl.tensor:
    return notes + row_index(job, queries, tl.cdiv(job.queries, 128) * 128)[:, None] * 2 + tl.arange(0, 2)[None, :]


@triton.jit
def store_query_gradient(
    job: Job,
    queries: Rows,
    gradient: tl.tensor,
    level: tl.tensor,
    delta: tl.tensor,
    dq: tl.tuple,
    dbeta: tl.tensor,
    notes: tl.tensor,
) -> None:
    """Also each row's share of β's gradient, and its notes for the gradients of the keys, where they are wanted."""
    store_turned_back(dq, job, queries, gradient, True)
    if dbeta is not None:  # ∂out/∂β = −out / (Σ exp + β), and β times that for a sink
        score = from_log2(job, _load_betas(job, queries) * LOG2_E) if job.SINKS else 0.0
        tl.store(dbeta + row_index(job, queries, job.queries), -delta * weight(job, score, level), queries.inside)
    if notes is not None:
        tl.store(_notes(job, queries, notes), tl.join(level, delta.to(level.dtype)))


@triton.jit
def _keys_by_queries(job: Job, of_keys: tl.tensor, of_queries: tl.tensor) -> tl.tensor:
    # A float32 product depends on the order of its operands in the last bit, which large scores magnify.
    if of_keys.dtype == tl.float32:
        result = product(job, of_queries, of_keys.T).T
    else:
        result = product(job, of_keys, of_queries.T)
    return result


@triton.jit
def add_key_gradients(
    job: Job,
    sums: tl.tuple,
    k: tl.tensor,
    v: tl.tensor,
    q: tl.tensor,
    do: tl.tensor,
    keys: Rows,
    queries: Rows,
    notes: tl.tensor,
    AT_EDGE: tl.constexpr,
) -> tl.tuple:
    """Works on [keys, queries], which spares transposing p and ds. Absent keys are left to the store."""
    level, delta = tl.split(tl.load(_notes(job, queries, notes)))
    s = pairs.biased(job, _keys_by_queries(job, k, q), queries, keys, True)
    p = weight(job, pairs.in_band(job, s, queries, keys, AT_EDGE, True), level[None, :])
    dv = product(job, pairs.dropped(job, p, queries, keys, True), do, sums[1])
    ds = p * (pairs.dropped(job, _keys_by_queries(job, v, do), queries, keys, True) - delta.to(tl.float32)[None, :])
    pairs.store_score_gradients(job, ds, queries, keys, True)
    return product(job, ds, q, sums[0]), dv


@triton.jit
def store_key_gradients(job: Job, keys: Rows, sums: tl.tuple, dk: tl.tuple, dv: tl.tuple) -> None:
    key_sum, value_sum = sums
    if job.mask is not None:
        key_sum = tl.where(keys.present[:, None], key_sum, 0.0)
        value_sum = tl.where(keys.present[:, None], value_sum, 0.0)
    store_turned_back(dk, job, keys, key_sum, False)
    store(dv, job, keys, value_sum)
