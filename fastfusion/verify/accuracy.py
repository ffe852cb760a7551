"""Runs one case on one backend, holds it to the tolerance rule, and proves that this backend ran."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from fastfusion.kernels.runtime.launch import launches
from fastfusion.ops._dispatch import OPERATORS, forced
from fastfusion.verify.calls import draw_arguments, function
from fastfusion.verify.case import Case
from fastfusion.verify.rule import Error, assess


@dataclass(frozen=True)
class Verdict:
    errors: list[Error]
    forward_launches: int = 0
    backward_launches: int = 0
    fault: str | None = None
    """Why the case fails whatever its errors are."""

    @property
    def passed(self) -> bool:
        return self.fault is None and all(error.passed for error in self.errors)

    @property
    def worst(self) -> Error:
        """A failed tensor if there is one, else the one nearest its limit."""
        return max(self.errors, key=lambda error: (not error.passed, error.fused / error.allowed))


def runnable(case: Case, device: torch.device, backend: str = "fused") -> list[torch.dtype]:
    """The dtypes in which `device` can check a case. The interpreter lacks bfloat16, and the CPU kernels float16."""
    if device.type == "cuda":
        return list(case.dtypes)
    unserved = torch.bfloat16 if backend == "fused" else torch.float16
    return [] if case.gpu_only else [dtype for dtype in case.dtypes if dtype != unserved]


def backends(case: Case, device: torch.device) -> dict[str, torch.device]:
    """Each backend that the case's operator lists, and where it runs if the kernels run on `device`."""
    return {name: device if name == "fused" else torch.device("cpu") for name in OPERATORS[case.operator].backends}


def checks(case: Case, device: torch.device) -> Iterator[tuple[torch.dtype, torch.device, str]]:
    """The other arguments of every `check` of a case that this machine can make."""
    for backend, place in backends(case, device).items():
        yield from ((dtype, place, backend) for dtype in runnable(case, place, backend))


def check(case: Case, dtype: torch.dtype, device: torch.device, backend: str = "fused") -> Verdict:
    """Run one case once, forward and backward, and compare it with the float64 reference."""
    arguments, at_start = draw_arguments(case, dtype, device), launches.total()
    with np.errstate(over="ignore"):  # the interpreter's NumPy warns as a sigmoid saturates
        with forced(backend) as ran:
            outputs = function(case)(**arguments)
        forward = launches.total() - at_start
        errors = assess(case, dtype, outputs, arguments)
    backward = launches.total() - at_start - forward
    proven = (case.operator, backend) in ran and (backend != "fused" or (forward > 0 and backward > 0))
    return Verdict(errors, forward, backward, None if proven else f"the {backend} backend did not run")
