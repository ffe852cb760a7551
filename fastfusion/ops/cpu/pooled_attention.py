"""Pooled attention: PyTorch's matrix products, with a native pass before and after each."""

from typing import Any

import torch
from torch import Tensor

from fastfusion.ops._library import define, differentiable
from fastfusion.ops.cpu._native import floats, run, with_whole_rows
from fastfusion.ops.cpu._softmax import log_betas, rope_table

_ACTIVATIONS = {"softmax": 0, "tanh": 1, "relu": 2}  # as in pooled_attention.cpp


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Autocast leaves a product with `out` alone."""
    return torch.matmul(a, b, out=a.new_empty((*a.shape[:-1], b.shape[-1])))


def _by_segment(rows: Tensor) -> Tensor:
    """[B,H,L,S,D], in which the scores are one product over S·D, seen as [B,S,L,H,D]."""
    return rows.transpose(1, 3)


def _map_buffers(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The map, whose rows lie in the order (token, head) of the output's; the scores; and q and k after RoPE."""
    (batch, segments, tokens), (heads, head_size) = q.shape[:3], q.shape[-2:]
    map = q.new_empty((batch, tokens, heads, tokens))
    return map, q.new_empty((batch, heads, tokens, tokens)), q.new_empty((2, batch, heads, tokens, segments, head_size))


def _launch_map(q: Tensor, k: Tensor | None, prior: Tensor | None, alpha: Tensor | None, *rest: Any) -> Any:
    betas, bias, beta, rope_base, scale, activation = rest
    map, scores, turned = buffers = _map_buffers(q)
    table = rope_table(q.shape[2], q.shape[-1], rope_base)
    for side, x in enumerate(q.unbind(3) if k is None else (q, k)):
        shift, factor = None if bias is None else floats(bias[side]), 1.0 if side else scale
        run("turn_rows", with_whole_rows(x), shift, table, 1, factor, _by_segment(turned[side]), None)
    torch.matmul(turned[0].flatten(3), turned[1].flatten(3).mT, out=scores)
    settings = (_ACTIVATIONS[activation], log_betas(q, q.shape[-2], betas, beta), floats(alpha))
    run("map_forward", scores, *settings, floats(prior), map.transpose(1, 2))
    return buffers


def _map_gradient_buffers(dmap: Tensor, scores: Tensor, turned: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """Those of the packed q and k and of the prior; of alpha and β for each row; and of the bias for each sample."""
    batch, heads, tokens, segments, head_size = turned.shape[1:]
    sums = ((heads, tokens, tokens), (2, heads, tokens), (2, batch, heads, head_size))
    dqk = turned.new_empty((batch, segments, tokens, 2, heads, head_size))
    return dqk, *(turned.new_empty(shape, dtype=torch.float32) for shape in sums)


def _launch_map_backward(dmap: Tensor, scores: Tensor, turned: Tensor, alpha: Tensor | None, *rest: Any) -> Any:
    betas, beta, rope_base, scale, activation = rest
    dqk, dprior, by_row, by_sample = buffers = _map_gradient_buffers(dmap, scores, turned)
    _, _, heads, tokens, _, head_size = turned.shape
    dscores, (q, k) = scores.new_empty(scores.shape), turned.flatten(4)
    settings = (_ACTIVATIONS[activation], log_betas(q, heads, betas, beta), floats(alpha))
    run("map_backward", scores.contiguous(), *settings, with_whole_rows(dmap).transpose(1, 2), dscores, dprior, by_row)
    table = rope_table(tokens, head_size, rope_base)
    for side, factors in enumerate(((dscores, k), (dscores.mT, q))):
        gradient = _by_segment(_product(*factors).view(turned.shape[1:]))
        run("turn_rows", gradient, None, table, -1, 1.0 if side else scale, dqk[:, :, :, side], by_sample[side])
    return buffers


_SETTINGS = "float beta, float? rope_base, float scale, str activation"
_map = define(
    "cpu_attention_map(Tensor q, Tensor? k, Tensor? prior, Tensor? alpha, Tensor? betas, Tensor? bias,"
    f" {_SETTINGS}) -> (Tensor, Tensor, Tensor)",
    _launch_map,
    _map_buffers,
)
_map_backward = define(
    "cpu_attention_map_backward(Tensor dmap, Tensor scores, Tensor turned, Tensor? alpha, Tensor? betas,"
    f" {_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _launch_map_backward,
    _map_gradient_buffers,
)


def _save_map(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, k, _, alpha, betas, _, *ctx.settings = inputs
    ctx.packed = k is None
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:], alpha, betas)


def _map_gradients(ctx: Any, dmap: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    dqk, dprior, by_row, by_sample = _map_backward(dmap, *ctx.saved_tensors, *ctx.settings)
    return *((dqk, None) if ctx.packed else dqk.unbind(3)), dprior, *by_row.sum(2).unbind(), by_sample.sum(1)


_call_map = differentiable(_map, _save_map, _map_gradients)


def attention_map(q: Tensor, k: Tensor | None, *inputs: Any) -> Tensor:
    """[B,L,H,L]. Without k, q is packed. `inputs` are those of `ops.pooled_attention.map_inputs`."""
    return _call_map(q, k, *inputs)[0]


def _swapped(x: Tensor) -> Tensor:
    """[B,I,J,C] -> contiguous [B,J,I,C]"""
    y = x.new_empty(x.transpose(1, 2).shape)
    run("swap_rows", with_whole_rows(x), y)
    return y


def _apply_buffer(map: Tensor, x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:3], map.shape[2], x.shape[3]))


def _launch_apply(map: Tensor, x: Tensor) -> Tensor:
    """All segments stand side by side, so that a sample is one product."""
    rows = _product(map.flatten(1, 2), _swapped(x).flatten(2)).unflatten(2, (x.shape[1], x.shape[3]))
    y = _apply_buffer(map, x)  # not a view, which autograd would forbid the caller to change in place
    run("swap_rows", rows, y.flatten(2, 3))
    return y


def _launch_apply_backward(dy: Tensor, map: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    dy = _swapped(dy.flatten(2, 3)).flatten(2)
    dx = _product(map.flatten(1, 2).mT, dy).unflatten(2, (x.shape[1], x.shape[3]))
    return _product(dy, _swapped(x).flatten(2).mT).view(map.shape), _swapped(dx)


_apply = define("cpu_apply_map(Tensor map, Tensor x) -> Tensor", _launch_apply, _apply_buffer)
_apply_backward = define(
    "cpu_apply_map_backward(Tensor dy, Tensor map, Tensor x) -> (Tensor, Tensor)",
    _launch_apply_backward,
    lambda dy, map, x: (map.new_empty(map.shape), x.new_empty(x.shape)),
)
apply_map = differentiable(
    _apply,
    lambda ctx, inputs, _: ctx.save_for_backward(*inputs),
    lambda ctx, dy: _apply_backward(dy, *ctx.saved_tensors),
)
"""Of a map [B,L,H,L]."""
