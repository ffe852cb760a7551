"""Pooled attention. Between its two halves, a map is [B,L,H,L]: its rows are in the order of the output's."""

from typing import Any

import torch
from torch import Tensor

from fastfusion.ops._library import define, differentiable
from fastfusion.ops.cpu._native import floats, in_huge_pages, run, with_whole_rows
from fastfusion.ops.cpu._softmax import log_betas, rope_table

_ACTIVATIONS = {"softmax": 0, "tanh": 1, "relu": 2}  # as in attention_map.cpp
_ARGUMENTS = (
    "Tensor q, Tensor? k, Tensor? prior, Tensor? alpha, Tensor? betas, Tensor? bias,"
    " float beta, float? rope_base, float scale, str activation"
)


def _problem(q: Tensor, k: Tensor | None, prior: Tensor | None, alpha: Tensor | None, *rest: Any) -> tuple[Any, ...]:
    betas, bias, beta, rope_base, scale, activation = rest
    _, _, tokens, *_, heads, head_size = q.shape
    rows = with_whole_rows(q), None if k is None else with_whole_rows(k)
    softmax = rope_table(tokens, head_size, rope_base), log_betas(q, heads, betas, beta)
    return *rows, floats(bias), *softmax, floats(alpha), scale, _ACTIVATIONS[activation]


def _map_buffer(q: Tensor, *_: Any) -> Tensor:
    batch, tokens, heads = q.shape[0], q.shape[2], q.shape[-2]
    return q.new_empty(batch, tokens, heads, tokens)


def _launch_map(*inputs: Any) -> Tensor:
    in_huge_pages(map := _map_buffer(*inputs))
    run("map_forward", *_problem(*inputs), floats(inputs[2]), map)
    return map


def _map_gradient_buffers(dmap: Tensor, q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the packed q and k, and of the prior; and for each sample and head, those of alpha, β and the bias."""
    (batch, segments, tokens), (heads, head_size) = q.shape[:3], q.shape[-2:]
    dprior = q.new_empty(heads, tokens, tokens, dtype=torch.float32)
    sums = dprior.new_empty(batch, heads, 2 + 2 * head_size)
    return q.new_empty(batch, segments, tokens, 2, heads, head_size), dprior, sums


def _launch_map_backward(dmap: Tensor, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    in_huge_pages(*(buffers := _map_gradient_buffers(dmap, *inputs)))
    run("map_backward", *_problem(*inputs), with_whole_rows(dmap), *buffers)
    return buffers


_map = define(f"cpu_attention_map({_ARGUMENTS}) -> Tensor", _launch_map, _map_buffer)
_map_backward = define(
    f"cpu_attention_map_backward(Tensor dmap, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _launch_map_backward,
    _map_gradient_buffers,
)


def _save_map(ctx: Any, inputs: tuple[Any, ...], _: Tensor) -> None:
    ctx.packed, ctx.settings = inputs[1] is None, inputs[6:]
    ctx.save_for_backward(*inputs[:6])


def _map_gradients(ctx: Any, dmap: Tensor) -> tuple[Tensor | None, ...]:
    dqk, dprior, by_sample = _map_backward(dmap, *ctx.saved_tensors, *ctx.settings)
    sums = by_sample.sum(0)
    dbias = sums[:, 2:].reshape(len(sums), 2, -1).transpose(0, 1)
    return *((dqk, None) if ctx.packed else dqk.unbind(3)), dprior, sums[:, 0], sums[:, 1], dbias


attention_map = differentiable(_map, _save_map, _map_gradients)
"""Of q, k and those of `ops.pooled_attention.map_inputs`. Without k, q is packed."""


def _apply_buffer(map: Tensor, x: Tensor) -> Tensor:
    batch, segments, tokens, channels = x.shape
    return x.new_empty(batch, segments, tokens, map.shape[2], channels)


def _launch_apply(map: Tensor, x: Tensor) -> Tensor:
    in_huge_pages(y := _apply_buffer(map, x))
    run("apply_forward", with_whole_rows(map.flatten(1, 2)), with_whole_rows(x), y.flatten(2, 3))
    return y


def _apply_gradient_buffers(dy: Tensor, map: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return map.new_empty(map.shape), x.new_empty(x.shape)


def _launch_apply_backward(dy: Tensor, map: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    dmap, dx = _apply_gradient_buffers(dy, map, x)
    if dy.numel() == 0:
        return dmap.zero_(), dx.zero_()
    in_huge_pages(dmap, dx)
    inputs = (with_whole_rows(t) for t in (map.flatten(1, 2), x, dy.flatten(2, 3)))
    run("apply_backward", *inputs, dmap.flatten(1, 2), dx)
    return dmap, dx


_apply = define("cpu_apply_map(Tensor map, Tensor x) -> Tensor", _launch_apply, _apply_buffer)
_apply_backward = define(
    "cpu_apply_map_backward(Tensor dy, Tensor map, Tensor x) -> (Tensor, Tensor)",
    _launch_apply_backward,
    _apply_gradient_buffers,
)
apply_map = differentiable(
    _apply,
    lambda ctx, inputs, _: ctx.save_for_backward(*inputs),
    lambda ctx, dy: _apply_backward(dy, *ctx.saved_tensors),
)
