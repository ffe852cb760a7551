"""The one fused operator behind every attention but the pooled one, and what their public functions share."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfusion.kernels.attention.layout import SCHEMA, TENSORS, Arguments, forward_buffers, gradient_buffers
from fastfusion.ops._checks import check_number
from fastfusion.ops._library import define, differentiable

LARGEST_HEAD = 128


def _fake_forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    return forward_buffers(Arguments(*inputs))


def _fake_backward(dout: Tensor, out: Tensor, lse: Tensor, bias_learns: bool, *inputs: Any) -> list[Tensor]:
    arguments = Arguments(*inputs)
    learning = (arguments.betas, arguments.bias if bias_learns else None)
    return gradient_buffers(arguments) + [x.new_empty(x.shape) for x in learning if x is not None]


_forward = define(f"attention({SCHEMA}) -> (Tensor, Tensor)", "attention.launchers:forward", _fake_forward)
_backward = define(
    f"attention_backward(Tensor dout, Tensor out, Tensor lse, bool bias_learns, {SCHEMA}) -> Tensor[]",
    "attention.launchers:backward",
    _fake_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:TENSORS])
    ctx.options = inputs[TENSORS:]


def _gradients(ctx: Any, dout: Tensor, _: None) -> tuple[Tensor | None, ...]:
    (out, lse, *tensors), bias_learns = ctx.saved_tensors, ctx.needs_input_grad[4]
    gradients = iter(_backward(dout, out, lse, bias_learns, *tensors, *ctx.options))
    return tuple(None if x is None else next(gradients, None) for x in tensors[:5])


_call = differentiable(_forward, _save, _gradients)


def attention(*arguments: Any) -> Tensor:
    """Takes the fields of `Arguments`."""
    return _call(*arguments)[0]


def scale_for(q: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)


def limit(q: Tensor) -> str | None:
    """Why the kernels cannot serve this shape."""
    return f"the kernels take head sizes up to {LARGEST_HEAD}" if q.shape[-1] > LARGEST_HEAD else None


def check_pairwise(name: str, x: Tensor, scores: Sequence[int], q: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    """Require a mask or a bias that broadcasts to the shape of the scores."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(dict.fromkeys(map(str, dtypes)))}, not {x.dtype}")
    if x.device != q.device:
        raise ValueError(f"{name} must be on {q.device}, with the other inputs, not on {x.device}")
    sizes = zip(reversed(x.shape), reversed(scores), strict=False)
    if not 2 <= x.ndim <= len(scores) or any(size != wanted and size != 1 for size, wanted in sizes):
        raise ValueError(f"{name} must have at least two axes and broadcast to {list(scores)}, not {list(x.shape)}")


def check_dropout(dropout_p: float) -> None:
    check_number("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, not {dropout_p}")


def hidden_in(bias: Tensor, mask: Tensor) -> Tensor:
    """`bias`, with -inf where `mask` is False. An axis that the mask was expanded along is not filled in."""
    if 0 in mask.stride():
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    return torch.where(mask, bias, -torch.inf)


def in_groups(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Views with the heads split into a group for each head of k and v, which are not copied."""
    groups, members = k.shape[-3], q.shape[-3] // k.shape[-3]
    if bias is not None and bias.ndim > 2:
        bias = bias.unsqueeze(-3) if bias.shape[-3] == 1 else bias.unflatten(-3, (groups, members))
    k, v = (x.unsqueeze(-3).expand(*x.shape[:-2], members, -1, -1) for x in (k, v))
    return q.unflatten(-3, (groups, members)), k, v, bias
