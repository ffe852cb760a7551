"""CSA, and MAG on the same kernels."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from fastfusion import reference
from fastfusion.ops._checks import check_tensor
from fastfusion.ops._dispatch import Operator
from fastfusion.ops._library import define, differentiable
from fastfusion.ops.cpu import csa as native
from fastfusion.shapes import CsaBuffers, channels_last, empty_like_dense, in_format

MAX_GROUP_CHANNELS = 128
_WEIGHTS = ("conv1x1_weight", "conv1x1_bias", "conv3x3_weight", "conv3x3_bias", "gn_weight", "gn_bias")


def csa(
    x: Tensor,
    conv1x1_weight: Tensor,
    conv1x1_bias: Tensor,
    conv3x3_weight: Tensor,
    conv3x3_bias: Tensor,
    gn_weight: Tensor,
    gn_bias: Tensor,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """Cross-spatial aggregation: gate each group of c channels of x[B,C,H,W] by a map computed from that group.

    All groups share the weights: [c,c,1,1] and [c] for conv1x1, [c,c,3,3] and [c] for conv3x3, [c] and [c] for the
    group norm. They may be float32 while x is not. The result has x's shape and dtype, under autocast too.
    x may have any strides; channels-last is fastest. The kernels serve c from 1 to 128.
    """
    return _csa(x, conv1x1_weight, conv1x1_bias, conv3x3_weight, conv3x3_bias, gn_weight, gn_bias, eps=eps)


def mag(
    x: Tensor,
    parts: Sequence[int],
    conv1x1_weight: Tensor,
    conv1x1_bias: Tensor,
    conv3x3_weight: Tensor,
    conv3x3_bias: Tensor,
    gn_weight: Tensor,
    gn_bias: Tensor,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """One CSA for each body part of x[B,C,S,frames·V], where token = frame·V + joint.

    Joints are sorted by part, and `parts` gives each part's joint count, so it sums to V. A part's grid is S rows by
    frames·(its joints) columns. The weights are those of `csa` with a leading axis of len(parts).
    """
    if not parts or any(not isinstance(joints, int) or joints < 1 for joints in parts):
        raise ValueError(f"parts must be positive joint counts, not {parts!r}")
    return _mag(x, list(parts), conv1x1_weight, conv1x1_bias, conv3x3_weight, conv3x3_bias, gn_weight, gn_bias, eps=eps)


def check_csa(x: Tensor, parts: list[int], *weights: Tensor, eps: float) -> str | None:
    """Raises on bad arguments, and returns the kernels' limit if x is past it. A plain CSA has no `parts`."""
    check_tensor("x", x, "BCHW")
    leading = (len(parts),) if parts else ()
    check_tensor("gn_bias", weights[-1], (*leading, "c"), like=x)
    c = weights[-1].shape[-1]
    for argument, weight, shape in zip(_WEIGHTS, weights, [(c, c, 1, 1), (c,), (c, c, 3, 3), (c,), (c,)], strict=False):
        check_tensor(argument, weight, (*leading, *shape), like=x)
    if c == 0 or x.shape[1] % c or 0 in x.shape[1:]:
        raise ValueError(f"x must have a grid and whole groups of {c} channels, but its shape is {list(x.shape)}")
    if parts and x.shape[3] % sum(parts):
        raise ValueError(f"x must have whole frames of {sum(parts)} joints on its last axis, not {x.shape[3]} tokens")
    if c > MAX_GROUP_CHANNELS:
        return f"a group has more than {MAX_GROUP_CHANNELS} channels"
    return "one sample has 2^29 elements or more" if prod(x.shape[1:]) >= 2**29 else None


def _fused(x: Tensor, parts: list[int], *weights: Tensor, eps: float) -> Tensor:
    return _call(x, parts, eps, *weights)[0]


def _without_parts(form: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *weights, eps: form(x, [], *weights, eps=eps)


def _fake_forward(x: Tensor, parts: list[int], eps: float, *weights: Tensor) -> tuple[Tensor, ...]:
    return empty_like_dense(x), *CsaBuffers.empty(x, len(parts), weights[-1].shape[-1])


def _fake_backward(dy: Tensor, x: Tensor, parts: list[int], weights: list[Tensor], *_: Any) -> tuple[Tensor, ...]:
    large = weights[2].numel()
    sizes = (sum(weight.numel() for weight in weights) - large, large)
    return empty_like_dense(x), *(x.new_empty(size, dtype=torch.float32) for size in sizes)


forward = define(
    f"csa(Tensor x, int[] parts, float eps, {', '.join(f'Tensor {name}' for name in _WEIGHTS)})"
    f" -> ({', '.join(['Tensor'] * (1 + len(CsaBuffers._fields)))})",
    "csa:forward",
    _fake_forward,
)
_backward = define(
    "csa_backward(Tensor dy, Tensor x, int[] parts, Tensor[] weights, Tensor[] saved, Tensor? y,"
    " Tensor? norm_gradients, Tensor? sample_weight) -> (Tensor, Tensor, Tensor)",
    "csa:backward",
    _fake_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, ctx.parts, _, *weights = inputs
    ctx.channels_last = channels_last(x)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(x, *weights, *output[1:])


def backward(
    dy: Tensor, parts: list[int], last: bool, kept: Sequence[Tensor], *through_norm: Tensor | None
) -> tuple[Tensor, ...]:
    """The gradients of x and the weights. `kept` is x, the weights and the forward pass's buffers."""
    x, *rest = kept
    weights, saved = rest[: len(_WEIGHTS)], rest[len(_WEIGHTS) :]
    dx, dsmall, dconv3x3 = _backward(dy, in_format(x, last), parts, weights, saved, *through_norm)
    flat = list(dsmall.split([weight.numel() for weight in (*weights[:2], *weights[3:])]))
    flat.insert(2, dconv3x3)
    return dx, *(gradient.view(weight.shape) for gradient, weight in zip(flat, weights, strict=True))


def _gradients(ctx: Any, dy: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    dx, *dweights = backward(dy, ctx.parts, ctx.channels_last, ctx.saved_tensors, None, None, None)
    return dx, None, None, *dweights


_call = differentiable(forward, _save, _gradients)
_mag = Operator("mag", check_csa, reference.mag, fused=_fused, cpu=native.csa)
_csa = Operator(
    "csa", _without_parts(check_csa), reference.csa, fused=_without_parts(_fused), cpu=_without_parts(native.csa)
)
