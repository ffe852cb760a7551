"""The tolerance rule: an operator may lose twice the most that plain PyTorch loses in its dtype, plus a small floor.

What plain PyTorch loses is random. On a tensor of a few elements it is often a tenth of its usual size, and an equally
good computation would then fail. So it is taken over `ROUNDINGS` roundings of the same problem.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import isfinite

import torch
from torch import Tensor

from fastfusion.runtime.hardware import without_tf32
from fastfusion.verify.calls import Arguments, as_tuple, differentiate, draw_arguments, incoming_gradient, literal
from fastfusion.verify.case import Case

ROUNDINGS = 32
# As a share of the largest exact value: one rounding step of a 16-bit type, and float32's noise in a long sum.
RELATIVE_FLOOR = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
ABSOLUTE_FLOOR = 1e-6

Outputs = Tensor | tuple[Tensor, ...]
Incoming = Callable[[Tensor], Tensor]
Pairs = dict[str, tuple[Tensor, Tensor]]
"""By name, each output, gradient and buffer of a call, with its value in float64."""


@dataclass(frozen=True)
class Error:
    """The largest absolute errors of one output or gradient against float64."""

    tensor: str
    fused: float
    plain: float
    floor: float

    @property
    def allowed(self) -> float:
        return 2 * self.plain + self.floor

    @property
    def passed(self) -> bool:
        return self.fused <= self.allowed  # false for NaN

    def __str__(self) -> str:
        return f"{self.tensor} is off by {self.fused:.1e}, and may be by {self.allowed:.1e}"


def beside_float64(
    case: Case, outputs: Outputs, arguments: Arguments, wide: Arguments, incoming: Incoming = incoming_gradient
) -> Pairs:
    """Finish a call with its backward pass, and make the same call of the reference on the `wide` arguments.

    An output that rounding has moved across zero gets no incoming gradient in either. An activation's slope jumps
    there, so both gradients are right, and their difference would hide every real error.
    """
    own, exact = list(as_tuple(outputs)), list(as_tuple(literal(case)(**wide)))
    for index, (y, truth) in enumerate(zip(own, exact, strict=True)):
        if y.shape == truth.shape and (crossed := y.sign() != truth.sign()).any():
            own[index], exact[index] = (torch.where(crossed, z.detach(), z) for z in (y, truth))
    results, truths = differentiate(tuple(own), arguments, incoming), differentiate(tuple(exact), wide, incoming)
    return {name: (results[name], truth) for name, truth in truths.items()}


def _largest(x: Tensor) -> float:
    return x.abs().max().item() if x.numel() else 0.0


def _in_range(result: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Zero in both wherever the truth is too large for the result's dtype, and the result is that infinity."""
    overflowed = result.isinf() & (result == truth.to(result.dtype))
    return result.masked_fill(overflowed, 0), truth.masked_fill(overflowed, 0)


def _error(name: str, result: Tensor, truth: Tensor, dtype: torch.dtype) -> Error:
    if result.shape != truth.shape:
        return Error(name, float("inf"), 0.0, ABSOLUTE_FLOOR)
    result, truth = _in_range(result, truth)
    return Error(name, _largest(result - truth), 0.0, RELATIVE_FLOOR[dtype] * _largest(truth) + ABSOLUTE_FLOOR)


def plain_losses(
    case: Case, dtype: torch.dtype, device: torch.device, rounding: int, incoming: Incoming = incoming_gradient
) -> dict[str, float]:
    """The largest errors of the reference in `dtype`. Where that overflows, it computes the same values in float32."""
    for computed in (dtype, torch.float32):
        arguments = draw_arguments(case, dtype, device, computed, rounding)
        wide = draw_arguments(case, dtype, device, torch.float64, rounding)
        with without_tf32(torch.backends.cudnn.conv):  # type: ignore[attr-defined]  # it would make the rule lenient
            pairs = beside_float64(case, literal(case)(**arguments), arguments, wide, incoming)
        lost = {name: _error(name, *pair, dtype).fused for name, pair in pairs.items()}
        if all(map(isfinite, lost.values())):
            return lost
    return dict.fromkeys(lost, 0.0)


def hold_to_rule(case: Case, dtype: torch.dtype, pairs: Pairs, incoming: Incoming = incoming_gradient) -> list[Error]:
    """The errors of `pairs`. More roundings only raise the allowance, so they stop once every tensor is within it."""
    errors = [_error(name, *pair, dtype) for name, pair in pairs.items()]
    device = next(iter(pairs.values()))[0].device
    for rounding in range(ROUNDINGS):
        lost = plain_losses(case, dtype, device, rounding, incoming)
        errors = [replace(error, plain=max(error.plain, lost[error.tensor])) for error in errors]
        if all(error.passed for error in errors):
            break
    return errors


def assess(
    case: Case, dtype: torch.dtype, outputs: Outputs, arguments: Arguments, incoming: Incoming = incoming_gradient
) -> list[Error]:
    """The errors of a call that gave `outputs` from the case's `arguments`, and of its backward pass."""
    wide = draw_arguments(case, dtype, as_tuple(outputs)[0].device, torch.float64)
    return hold_to_rule(case, dtype, beside_float64(case, outputs, arguments, wide, incoming), incoming)
