"""`beta_attention` and `axis_attention`, with the arguments of the operator in `ops/_attention.py`."""

from typing import Any

import torch
from torch import Tensor

from fastfusion.kernels.attention.layout import SCHEMA, empty_like, unpack
from fastfusion.ops._library import define, differentiable
from fastfusion.ops.cpu._native import in_huge_pages, run, with_whole_rows
from fastfusion.ops.cpu._softmax import log_betas, rope_table


def _sequences(x: Tensor, layout: str) -> Tensor:
    """[batch, group, head, token, channel]"""
    if "g" not in layout:
        x, layout = x[None], f"g{layout}"
    return with_whole_rows(x).permute(*map(layout.index, "bght"), 4)


def _problem(q: Tensor, k: Tensor | None, v: Tensor | None, mask: Tensor | None, *rest: Any) -> tuple[Any, ...]:
    betas, layout, beta, rope_base, scale, causal = rest
    q, k, v = (_sequences(x, layout) for x in unpack(q, k, v))
    if mask is not None:
        mask = mask[:, None] if "g" not in layout else mask.permute(*map(layout.index, "bgt"))
    table = rope_table(max(q.shape[3], k.shape[3]), q.shape[4], rope_base)
    return q, k, v, mask, "g" in layout, log_betas(q, q.shape[2], betas, beta), table, scale, causal


def _output_buffer(q: Tensor, k: Tensor | None, v: Tensor | None, *rest: Any) -> Tensor:
    return empty_like(unpack(q, k, v)[0], rest[2])


def _launch_forward(*inputs: Any) -> Tensor:
    in_huge_pages(out := _output_buffer(*inputs))
    run("attention_forward", *_problem(*inputs), _sequences(out, inputs[5]))
    return out


def _gradient_buffers(dout: Tensor, q: Tensor, k: Tensor | None, v: Tensor | None, *rest: Any) -> Any:
    """Those of q, k and v, and β's for each sequence. Batched gradients need a fixed number, so some may be empty."""
    layout = rest[2]
    sequences = [dout.shape[layout.index(axis)] if axis in layout else 1 for axis in "bgh"]
    gradients = (q.new_empty(0) if x is None else empty_like(x, layout) for x in (q, k, v))
    return *gradients, q.new_empty(sequences, dtype=torch.float32)


def _launch_backward(dout: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    *gradients, dbetas = buffers = _gradient_buffers(dout, *inputs)
    in_huge_pages(*gradients)
    apart = unpack(gradients[0]) if inputs[1] is None else gradients
    by_sequence = (_sequences(x, inputs[5]) for x in (dout, *apart))
    run("attention_backward", *_problem(*inputs), *by_sequence, dbetas)
    return buffers


_forward = define(f"cpu_attention({SCHEMA}) -> Tensor", _launch_forward, _output_buffer)
_backward = define(
    f"cpu_attention_backward(Tensor dout, {SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    _launch_backward,
    _gradient_buffers,
)


def _save(ctx: Any, inputs: tuple[Any, ...], _: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _gradients(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    *gradients, dbetas = _backward(dout, *ctx.saved_tensors, *ctx.options)
    return *gradients, None, dbetas.sum((0, 1)) if ctx.needs_input_grad[4] else None


attention = differentiable(_forward, _save, _gradients)
