"""Runs a case forward and backward, on the kernels or on the reference."""

from collections.abc import Callable
from random import Random
from typing import Any

import torch
from torch import Tensor

from fastfusion import ops, reference, use_backend
from fastfusion.verify.case import Case

Arguments = dict[str, Any]


def draw_arguments(
    case: Case, dtype: torch.dtype, device: torch.device | str, widened: torch.dtype | None = None, rounding: int = 0
) -> Arguments:
    """The same values on every call. They are rounded to `dtype`, and then `widened` to another if that is given.

    Each `rounding` but 0 first shrinks every tensor by up to 5%. The problem stays about as hard, and constants
    and zeros stay so, but all its rounding errors fall anew.
    """
    factors = Random(rounding)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        arguments = dict(case.draw())
    for name, value in arguments.items():
        if isinstance(value, Tensor) and value.is_floating_point():
            stays_float32 = isinstance(value, torch.nn.Parameter) or name in case.buffers
            scaled = value.detach() * (factors.uniform(0.95, 1.0) if rounding else 1.0)
            rounded = scaled.to(device, torch.float32 if stays_float32 else dtype)
            held = rounded.to(torch.promote_types(rounded.dtype, widened or dtype))
            arguments[name] = held.requires_grad_(name not in case.buffers)
        elif isinstance(value, Tensor):
            arguments[name] = value.to(device, copy=True)
    return arguments


def function(case: Case) -> Callable[..., Any]:
    """What the case calls, on whichever backend is in force."""
    return case.fusion or getattr(ops, case.operator)


def fused(case: Case) -> Callable[..., Any]:
    """The case's operator, held to the kernels."""
    return use_backend("fused")(function(case))


def literal(case: Case) -> Callable[..., Any]:
    """The case's reference."""
    return getattr(reference, case.operator) if case.fusion is None else use_backend("reference")(case.fusion)


def as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def incoming_gradient(output: Tensor) -> Tensor:
    """Seeded noise that every dtype holds exactly."""
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return ((noise * 16).round() / 16).to(output)


def differentiate(
    outputs: Tensor | tuple[Tensor, ...], arguments: Arguments, incoming: Callable[[Tensor], Tensor] = incoming_gradient
) -> dict[str, Tensor]:
    """By name: the outputs, each argument's gradient ("d" + its name), and the final value of each buffer."""
    outputs = as_tuple(outputs)
    results = {f"out{index or ''}": output.detach() for index, output in enumerate(outputs)}
    numbers = {name: x for name, x in arguments.items() if isinstance(x, Tensor) and x.dtype != torch.bool}
    inputs = {name: x for name, x in numbers.items() if x.requires_grad}
    live = [output for output in outputs if output.requires_grad]
    gradients = torch.autograd.grad(live, list(inputs.values()), [incoming(y) for y in live], materialize_grads=True)
    results |= {f"d{name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}
    return results | {name: x for name, x in numbers.items() if name not in inputs}


def cause(error: Exception) -> str:
    """In one line, why a call failed. Triton's compiler quotes the source first, and ends with the reason."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1 if type(error).__module__.startswith("triton.compiler") else 0]
