"""A linear layer, or a stack of them, with an optional GELU."""

from typing import Any

import torch
from torch import Tensor

from fastfusion import reference
from fastfusion.ops._checks import autocast, check_stack, check_tensor
from fastfusion.ops._dispatch import Operator
from fastfusion.ops._library import define, differentiable


def linear_act(x: Tensor, weight: Tensor, bias: Tensor, *, gelu: bool = False) -> Tensor:
    """x·weightᵀ + bias, then GELU (the erf form, to float32's precision) if asked for.

    The product runs in x's dtype with float32 sums. The parameters may stay float32 under half-precision inputs:
    they are rounded as they are read, and their gradients come back in their own dtype.

    Args:
        x: [...,I]. Autocast applies.
        weight: [O,I]; or [G,O,I] for a stack of G layers, of which layer g takes x[g].
        bias: [O] or [G,O].

    Returns:
        [...,O] in x's dtype.
    """
    return _operator(autocast(x), weight, bias, gelu=gelu)


def _check(x: Tensor, weight: Tensor, bias: Tensor, gelu: bool) -> str | None:
    check_stack(x, weight, ("O",))
    check_tensor("bias", bias, weight.shape[:-1], like=x)
    if not torch.compiler.is_exporting() and x.numel() >= 2**30 * x.shape[-1]:  # it would bound an export's batch
        return "x has 2³⁰ rows or more"
    return "weight is float64" if weight.dtype == torch.float64 else None


def _fused(x: Tensor, weight: Tensor, bias: Tensor, gelu: bool) -> Tensor:
    # A traced graph may be differentiated later, whatever the mode in which it was traced.
    inference = not torch.is_grad_enabled() or not (x.requires_grad or weight.requires_grad or bias.requires_grad)
    for_slope = gelu and (not inference or torch.compiler.is_compiling() or torch.jit.is_tracing())
    return _call(x, weight, bias, gelu, for_slope)[0]


def _fake(x: Tensor, weight: Tensor, bias: Tensor, gelu: bool, for_slope: bool) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], weight.shape[-2])
    return x.new_empty(shape), x.new_empty(shape if for_slope else 0)


def _fake_backward(
    dy: Tensor, slope: Tensor | None, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    d_bias = weight.new_empty(weight.shape[:-1], dtype=torch.float32)
    return x.new_empty(x.shape if for_x else 0), weight.new_empty(weight.shape if for_weight else 0), d_bias


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, gelu, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1] if gelu else None, x, weight)


_forward = define(
    "linear_act(Tensor x, Tensor weight, Tensor bias, bool gelu, bool for_slope) -> (Tensor, Tensor)",
    "linear_act:forward",
    _fake,
)
_backward = define(
    "linear_act_backward(Tensor dy, Tensor? slope, Tensor x, Tensor weight, bool for_x, bool for_weight)"
    " -> (Tensor, Tensor, Tensor)",
    "linear_act:backward",
    _fake_backward,
)
_call = differentiable(_forward, _save, lambda ctx, dy, _: _backward(dy, *ctx.saved_tensors, *ctx.needs_input_grad[:2]))
_operator = Operator("linear_act", _check, reference.linear_act, fused=_fused)
