"""The one fused operator behind `beta_attention`, `axis_attention` and their packed forms."""

import math
from typing import Any

from torch import Tensor

from fastfusion.kernels.attention.layout import SCHEMA, forward_buffers, gradient_buffers, unpack
from fastfusion.ops._library import define, differentiable

LARGEST_HEAD = 128


def _fake_forward(q: Tensor, k: Tensor | None, v: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    _, _, layout, *_ = rest
    return forward_buffers(unpack(q, k, v)[0], layout)


def _fake_backward(*arguments: Any) -> list[Tensor]:
    _, _, _, q, k, v, _, betas, layout, *_ = arguments
    return gradient_buffers(q, k, v, layout) + ([] if betas is None else [betas.new_empty(betas.shape)])


_forward = define(f"attention({SCHEMA}) -> (Tensor, Tensor)", "attention.launchers:forward", _fake_forward)
_backward = define(
    f"attention_backward(Tensor dout, Tensor out, Tensor lse, {SCHEMA}) -> Tensor[]",
    "attention.launchers:backward",
    _fake_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.options = inputs[5:]


def _gradients(ctx: Any, dout: Tensor, _: None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    gradients = _backward(dout, *saved, *ctx.options)
    dbetas = None if saved[-1] is None else gradients.pop()
    return *gradients, *(None,) * (4 - len(gradients)), dbetas


_call = differentiable(_forward, _save, _gradients)


def attention(*arguments: Any) -> Tensor:
    """The arguments are those in `SCHEMA`."""
    return _call(*arguments)[0]


def scale_for(q: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)


def limit(q: Tensor) -> str | None:
    """Why the kernels cannot serve this shape."""
    return f"the kernels take head sizes up to {LARGEST_HEAD}" if q.shape[-1] > LARGEST_HEAD else None
