"""Runs one case on the kernels, holds it to the tolerance rule, and proves that they ran."""

from dataclasses import dataclass

import numpy as np
import torch

from fastfusion.verify.calls import draw_arguments, fused
from fastfusion.verify.case import Case
from fastfusion.verify.rule import Error, assess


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


def runnable(case: Case, device: torch.device) -> list[torch.dtype]:
    """The dtypes in which `device` can check a case. The interpreter computes bfloat16 wrongly."""
    if device.type == "cuda":
        return list(case.dtypes)
    return [] if case.gpu_only else [dtype for dtype in case.dtypes if dtype != torch.bfloat16]


def check(case: Case, dtype: torch.dtype, device: torch.device) -> Verdict:
    """Run one case on the kernels once, forward and backward, and compare it with the float64 reference."""
    from fastfusion.kernels.runtime.launch import launches

    arguments, at_start = draw_arguments(case, dtype, device), launches.total()
    with np.errstate(over="ignore"):  # the interpreter's NumPy warns as a sigmoid saturates
        outputs = fused(case)(**arguments)
        after_forward = launches.total()
        errors = assess(case, dtype, outputs, arguments)
    return Verdict(errors, after_forward - at_start, launches.total() - after_forward)
