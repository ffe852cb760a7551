"""The two matrix products that make up pooled attention and its gradients.

An operand is [batch, head, token, segment, C] with C contiguous, given by the strides of the first four. Segments and
channels form one long axis of features, so a narrow C still fills a tile. One axis of a tile holds tokens in two
pieces: 150 of them fit 128 + 32, not 256.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastfusion.kernels.common.alignment import aligned
from fastfusion.kernels.common.rope import rotate


class Tiling(NamedTuple):
    rows: int
    tokens: int
    more_tokens: int  # the second piece; may be 0
    depth: int  # of one step of the sum
    precision: str


@triton.jit
def locate(row_tiles: tl.tensor, N: tl.tensor, heads: tl.tensor, T: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's batch, head, first row and first token. Neighbours share their operands through L2."""
    token_tiles = tl.cdiv(N, T.tokens + T.more_tokens)
    tile = tl.program_id(0) // token_tiles
    pair = tile // row_tiles
    first_token = tl.program_id(0) % token_tiles * (T.tokens + T.more_tokens)
    return (pair // heads).to(tl.int64), pair % heads, tile % row_tiles * T.rows, first_token


@triton.jit
def operand_strides(strides: tl.tuple, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Operands are views of dense buffers, so their strides are multiples of C."""
    ALIGN: tl.constexpr = 1 if C % 16 == 0 else C & -C
    return (
        aligned(strides[0], ALIGN),
        aligned(strides[1], ALIGN),
        aligned(strides[2], ALIGN),
        aligned(strides[3], ALIGN),
    )


@triton.jit
def at(token: tl.tensor, feature: tl.tensor, strides: tl.tuple, C: tl.constexpr) -> tl.tensor:
    return token[:, None] * strides[2] + (feature // C * strides[3] + feature % C)[None, :]


@triton.jit
def load_tokens(
    operand: tl.tensor,
    strides: tl.tuple,
    token: tl.tensor,
    tokens: tl.tensor,
    feature: tl.tensor,
    S: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    return tl.load(
        operand + at(token, feature, strides, C), (token < tokens)[:, None] & (feature < S * C)[None, :], 0.0
    )


@triton.jit(do_not_specialize=["S"])
def token_products(
    a: tl.tensor,
    a_strides: tl.tuple,
    b: tl.tensor,
    b_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    heads: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    padded_N: tl.tensor,
    S: tl.tensor,
    C: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """out[m,n] = Σ_features a[m]·b[n], with zeros from N up to `padded_N`."""
    batch, head, first_row, first_token = locate(tl.cdiv(M, T.rows), N, heads, T)
    a_strides, b_strides = operand_strides(a_strides, C), operand_strides(b_strides, C)
    a += batch * a_strides[0] + head * a_strides[1]
    b += batch * b_strides[0] + head * b_strides[1]
    m, n = first_row + tl.arange(0, T.rows), first_token + tl.arange(0, T.tokens)
    total = tl.zeros((T.rows, T.tokens), tl.float32)
    if T.more_tokens > 0:
        more_n = first_token + T.tokens + tl.arange(0, T.more_tokens)
        more_total = tl.zeros((T.rows, T.more_tokens), tl.float32)
    for start in range(0, S * C, T.depth):
        feature = start + tl.arange(0, T.depth)
        left = load_tokens(a, a_strides, m, M, feature, S, C)
        right = load_tokens(b, b_strides, n, N, feature, S, C)
        total = tl.dot(left, tl.trans(right), total, input_precision=T.precision)
        if T.more_tokens > 0:
            more_right = load_tokens(b, b_strides, more_n, N, feature, S, C)
            more_total = tl.dot(left, tl.trans(more_right), more_total, input_precision=T.precision)
    out += batch * out_strides[0] + head * out_strides[1] + m[:, None] * out_strides[2]
    tl.store(out + n[None, :], total, (m < M)[:, None] & (n < padded_N)[None, :])
    if T.more_tokens > 0:
        tl.store(out + more_n[None, :], more_total, (m < M)[:, None] & (more_n < padded_N)[None, :])


@triton.jit
def load_map(map: tl.tensor, strides: tl.tuple, shape: tl.tuple, n: tl.tensor, k: tl.tensor) -> tl.tensor:
    inside = (n < shape[0])[None, :] & (k < shape[1])[:, None]
    return tl.load(map + n[None, :] * strides[2] + k[:, None] * strides[3], inside, 0.0)


@triton.jit
def store_tokens(
    out: tl.tensor,
    strides: tl.tuple,
    total: tl.tensor,
    addends: tl.tuple,
    origin: tl.tensor,
    table: tl.tensor,
    token: tl.tensor,
    N: tl.tensor,
    feature: tl.tensor,
    S: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Returns the sum over the tokens of what it stored."""
    values = tl.trans(total.to(out.dtype.element_ty))  # rounded first: the transpose goes through shared memory
    inside = (token < N)[:, None] & (feature < S * C)[None, :]
    if table is not None:
        values = rotate(values, tl.load(table + token[:, None] * C + (feature % C)[None, :], inside, 0.0), -1.0)
    offsets = at(token, feature, strides, C)
    if addends is not None:
        for index in tl.static_range(len(addends)):
            values += tl.load(addends[index] + origin + offsets, inside, 0.0)
    tl.store(out + origin + offsets, values, inside)
    return tl.sum(tl.where(inside, values.to(tl.float32), 0.0), 0)


@triton.jit(do_not_specialize=["S"])
def mix_tokens(
    x: tl.tensor,
    x_strides: tl.tuple,
    map: tl.tensor,
    map_strides: tl.tuple,
    map_shape: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    addends: tl.tuple,
    sums: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    S: tl.tensor,
    C: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """out[n] = scale · Σ_k map[n,k]·x[k], turned back through RoPE if there is a table, plus `addends` laid out as out.

    It is computed transposed: the tensor cores take rows in 64s but columns in 8s, so the tokens go to the columns.
    `sums` is one half of [batch, token tiles, S, 2, heads, C], for the sums of out over each tile's tokens.
    """
    batch, head, first_feature, first_token = locate(tl.cdiv(S * C, T.rows), N, heads, T)
    x_strides, out_strides = operand_strides(x_strides, C), operand_strides(out_strides, C)
    x += batch * x_strides[0] + head * x_strides[1]
    map += batch * map_strides[0] + head * map_strides[1]
    feature, n = first_feature + tl.arange(0, T.rows), first_token + tl.arange(0, T.tokens)
    total = tl.zeros((T.rows, T.tokens), tl.float32)
    if T.more_tokens > 0:
        more_n = first_token + T.tokens + tl.arange(0, T.more_tokens)
        more_total = tl.zeros((T.rows, T.more_tokens), tl.float32)
    for start in range(0, K, T.depth):
        k = start + tl.arange(0, T.depth)
        left = tl.trans(load_tokens(x, x_strides, k, K, feature, S, C))
        total = tl.dot(left, load_map(map, map_strides, map_shape, n, k), total, input_precision=T.precision)
        if T.more_tokens > 0:
            more_right = load_map(map, map_strides, map_shape, more_n, k)
            more_total = tl.dot(left, more_right, more_total, input_precision=T.precision)
    origin = batch * out_strides[0] + head * out_strides[1]
    stored = store_tokens(out, out_strides, total * scale, addends, origin, table, n, N, feature, S, C)
    if T.more_tokens > 0:
        stored += store_tokens(out, out_strides, more_total * scale, addends, origin, table, more_n, N, feature, S, C)
    if sums is not None:
        token_tiles = tl.cdiv(N, T.tokens + T.more_tokens)
        tile = (batch * token_tiles + tl.program_id(0) % token_tiles) * S + feature // C
        tl.store(sums + tile * 2 * heads * C + head * C + feature % C, stored, feature < S * C)
