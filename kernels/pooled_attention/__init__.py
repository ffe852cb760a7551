"""Launchers of pooled attention. Maps and scores are [B,L,H,padded L], with zeros in the padding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfusion.kernels.common.alignment import alignment
from fastfusion.kernels.common.constants import constants
from fastfusion.kernels.common.dense import contiguous
from fastfusion.kernels.common.rope import rope_table
from fastfusion.kernels.pooled_attention.map_kernels import map_from_scores, rotate_heads, score_gradients
from fastfusion.kernels.pooled_attention.products import mix_tokens, token_products
from fastfusion.kernels.pooled_attention.settings import settings
from fastfusion.kernels.runtime.launch import ceil_div, gpu, launch, power_of_two, scratch
from fastfusion.kernels.runtime.replay import replayed
from fastfusion.shapes import padded_tokens

_TILE = 2048  # elements, in the kernels that are not products


def _strides(x: Tensor, axes: int = 4) -> tuple[int, ...]:
    # An axis of size 1 may have any stride, and an odd one would cost a compile of its own.
    return tuple(0 if size == 1 else stride for size, stride in zip(x.shape[:axes], x.stride(), strict=False))


def _token_products(product: str, a: Tensor, b: Tensor, out: Tensor) -> None:
    """a [B,H,M,S,C], b [B,H,N,S,C] -> out [B,H,M,padded N]"""
    (batch, heads, rows, segments, channels), tokens = a.shape, b.shape[2]
    tiling, options = settings(product, tokens, a)
    tiles = ceil_div(rows, tiling.rows) * ceil_div(tokens, tiling.tokens + tiling.more_tokens)
    operands = (a, _strides(a), b, _strides(b), out, _strides(out, 3))
    sizes = (heads, rows, tokens, out.shape[3], segments, channels)
    launch(token_products, (batch * heads * tiles,), *operands, *sizes, constants(tiling), **options)


def _token_tiles(product: str, out: Tensor) -> int:
    tiling, _ = settings(product, out.shape[2], out)
    return ceil_div(out.shape[2], tiling.tokens + tiling.more_tokens)


def _mix_tokens(
    product: str,
    map: Tensor,
    x: Tensor,
    out: Tensor,
    sums: Tensor | None = None,
    table: Tensor | None = None,
    scale: float = 1.0,
    addends: tuple[Tensor, ...] = (),
) -> None:
    """map [B,H,N or padded,K or padded], x [B,H,K,S,C] -> out [B,H,N,S,C]"""
    batch, heads, tokens, segments, channels = out.shape
    tiling, options = settings(product, tokens, x)
    tiles = ceil_div(segments * channels, tiling.rows) * _token_tiles(product, out)
    operands = (x, _strides(x), map, _strides(map), tuple(map.shape[2:]), out, _strides(out))
    if addends and options["num_warps"] == 8 and gpu(x).capability == 90 and channels % 4 == 0:
        # Two programs on a multiprocessor, as without the addends' loads. Narrower loads would spill.
        options = options | {"maxnreg": 128}
    epilogue = (addends or None, sums, table, scale)
    sizes = (heads, tokens, x.shape[2], segments, channels)
    launch(mix_tokens, (batch * heads * tiles,), *operands, *epilogue, *sizes, constants(tiling), **options)


def _rotate(x: Tensor, bias: Tensor | None, table: Tensor | None, out: Tensor) -> None:
    batch, segments, tokens, heads, head_size = x.shape
    lanes = power_of_two(head_size)
    rows = max(_TILE // lanes, 1)
    grid = (batch * ceil_div(tokens * heads * segments, rows),)
    sizes = (out.stride(1), segments, tokens, heads, head_size, lanes, rows, alignment(head_size, *_strides(x)))
    launch(rotate_heads, grid, x, _strides(x, 5), *contiguous(bias), table, out, *sizes)


def _map_tile(scores: Tensor, activation: str) -> tuple[int, int, int, str, int, int]:
    _, tokens, heads, padded = scores.shape
    return tokens, padded, heads, activation, power_of_two(padded), max(_TILE // power_of_two(padded), 1)


@replayed
def forward(
    q: Tensor,
    k: Tensor | None,
    x: Tensor | None,
    prior: Tensor | None,
    alpha: Tensor | None,
    betas: Tensor | None,
    bias: Tensor | None,
    beta: float,
    rope_base: float | None,
    scale: float,
    activation: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the map, the unscaled scores, and q and k after RoPE as [B,L,2,H,S,D]. Without k, q is packed."""
    (batch, segments, tokens), (heads, head_size) = q.shape[:3], q.shape[-2:]
    table = None if rope_base is None else rope_table(tokens, head_size, rope_base, q.device)
    rotated = q.new_empty((batch, tokens, 2, heads, segments, head_size))
    if k is None:
        _rotate(q.flatten(3, 4), bias, table, rotated)
    else:
        _rotate(q, None, table, rotated[:, :, 0])
        _rotate(k, None, table, rotated[:, :, 1])
    map = q.new_empty((batch, tokens, heads, padded_tokens(tokens)))
    scores = torch.empty_like(map, dtype=torch.float32)
    queries, keys = rotated.permute(2, 0, 3, 1, 4, 5)
    _token_products("scores", queries, keys, scores.transpose(1, 2))
    tile, learned = _map_tile(scores, activation), contiguous(prior, alpha, betas)
    launch(map_from_scores, (batch * ceil_div(tokens * heads, tile[-1]),), scores, *learned, map, beta, scale, *tile)
    return q.new_empty(0) if x is None else apply_forward(map, x), map, scores, rotated


def map_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the packed qk, of the prior, of alpha and beta as [2,H], and of qk's bias."""
    dqk, dprior, dper_head, dbias = _map_gradients_by_tile(*arguments)
    return dqk, dprior, dper_head.sum(0), dbias.sum(0) if dbias.ndim > 1 else dbias


@replayed
def _map_gradients_by_tile(
    dmap: Tensor,
    scores: Tensor,
    rotated: Tensor,
    alpha: Tensor | None,
    betas: Tensor | None,
    for_bias: bool,
    beta: float,
    rope_base: float | None,
    scale: float,
    activation: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    batch, tokens, _, heads, segments, head_size = rotated.shape
    scores, rotated = scores.contiguous(), rotated.contiguous()  # saved-tensor hooks may change their strides
    dscores = scratch(rotated.new_empty(dmap.shape))
    dqk = rotated.new_empty((batch, segments, tokens, 2, heads, head_size))
    dprior, dper_head = scores.new_empty((heads, tokens, tokens)), scores.new_empty((tokens, 2, heads))
    tensors = (scores, *contiguous(alpha, betas), dscores, dprior, dper_head)
    tile = _map_tile(scores, activation)
    launch(score_gradients, (tokens * heads,), dmap.contiguous(), *tensors, beta, scale, batch, *tile)

    table = None if rope_base is None else rope_table(tokens, head_size, rope_base, dmap.device)
    (queries, keys), (dq, dk) = rotated.permute(2, 0, 3, 1, 4, 5), dqk.permute(3, 0, 4, 2, 1, 5)
    dbias = scores.new_empty((batch * _token_tiles("dqk", dq) * segments, 2, heads, head_size) if for_bias else 0)
    sums = dbias.unbind(1) if for_bias else (None, None)
    _mix_tokens("dqk", dscores.permute(0, 2, 1, 3), keys, dq, sums[0], table, scale)
    _mix_tokens("dqk", dscores.permute(0, 2, 3, 1), queries, dk, sums[1], table, scale)
    return dqk, dprior, dper_head, dbias


def _by_token(x: Tensor) -> Tensor:
    """[B,S,L,C] or [B,S,L,H,C] as an operand with one head, whose tokens are the rows of the map."""
    return x.contiguous().flatten(2, -2).transpose(1, 2).unsqueeze(1)


def _as_matrix(map: Tensor) -> Tensor:
    return map.contiguous().flatten(1, 2).unsqueeze(1)


@replayed
def apply_forward(map: Tensor, x: Tensor) -> Tensor:
    y = x.new_empty((*x.shape[:3], map.shape[2], x.shape[3]))
    _mix_tokens("output", _as_matrix(map), _by_token(x), _by_token(y))
    return y


@replayed
def apply_backward(dy: Tensor, map: Tensor, x: Tensor, addends: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
    """dmap, and dx plus `addends`, the gradients from x's other consumers.

    dmap stays float32: alpha's and beta's gradients are sums over all of it, which cancel.
    """
    dmap, dx, dy = map.new_empty(map.shape, dtype=torch.float32), x.new_empty(x.shape), _by_token(dy)
    _mix_tokens("dx", _as_matrix(map).mT, dy, _by_token(dx), addends=tuple(_by_token(term) for term in addends))
    _token_products("dmap", dy, _by_token(x), _as_matrix(dmap))
    return dmap, dx
