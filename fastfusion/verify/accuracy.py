"""The tolerance rule: the kernels may lose twice what plain PyTorch loses in the same dtype, plus a small floor."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastfusion.verify.calls import differentiate, draw_arguments, fused, literal
from fastfusion.verify.case import Case

# As a share of the largest exact value: one rounding step of a 16-bit type, and float32's noise in a long sum.
RELATIVE_FLOOR = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
ABSOLUTE_FLOOR = 1e-6


@dataclass(frozen=True)
class Error:
    """The largest absolute errors of one output or gradient against float64."""

    tensor: str
    fused: float
    plain: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.fused <= self.allowed  # false for NaN


@dataclass(frozen=True)
class Verdict:
    errors: list[Error]
    forward_launches: int
    backward_launches: int

    @property
    def passed(self) -> bool:
        return all(error.passed for error in self.errors) and self.forward_launches > 0 and self.backward_launches > 0

    @property
    def worst(self) -> Error:
        """A failed tensor if there is one, else the one nearest its limit."""
        return max(self.errors, key=lambda error: (not error.passed, error.fused / error.allowed))


def _largest(x: Tensor) -> float:
    return x.abs().max().item() if x.numel() else 0.0


def judge(
    result: dict[str, Tensor], plain: dict[str, Tensor], exact: dict[str, Tensor], dtype: torch.dtype
) -> list[Error]:
    """Hold each tensor of `result` to the rule. Where plain PyTorch itself overflows, it excuses nothing."""
    errors = []
    for name, truth in exact.items():
        plain_error = _largest((plain[name] - truth).nan_to_num(0.0, 0.0, 0.0))
        error = _largest(result[name] - truth) if result[name].shape == truth.shape else float("inf")
        allowed = 2 * plain_error + RELATIVE_FLOOR[dtype] * _largest(truth) + ABSOLUTE_FLOOR
        errors.append(Error(name, error, plain_error, allowed))
    return errors


def run_reference(case: Case, dtype: torch.dtype, device: torch.device | str, widen: bool) -> dict[str, Tensor]:
    arguments = draw_arguments(case, dtype, device, widen)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 would make the rule lenient
        return differentiate(literal(case)(**arguments), arguments)


def runnable(case: Case, device: torch.device) -> list[torch.dtype]:
    """The dtypes in which `device` can check a case. The interpreter computes bfloat16 wrongly."""
    if device.type == "cuda":
        return list(case.dtypes)
    return [] if case.gpu_only else [dtype for dtype in case.dtypes if dtype != torch.bfloat16]


def check(case: Case, dtype: torch.dtype, device: torch.device) -> Verdict:
    """Run one case on the kernels, forward and backward, and compare it with the float64 reference."""
    from fastfusion.kernels.runtime.launch import launches

    arguments, at_start = draw_arguments(case, dtype, device), launches.total()
    with np.errstate(over="ignore"):  # the interpreter's NumPy warns as a sigmoid saturates
        outputs = fused(case)(**arguments)
        after_forward = launches.total()
        result = differentiate(outputs, arguments)
    plain, exact = (run_reference(case, dtype, device, widen) for widen in (False, True))
    errors = judge(result, plain, exact, dtype)
    return Verdict(errors, after_forward - at_start, launches.total() - after_forward)
