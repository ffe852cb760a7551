"""Holds the kernels that a step launches to the tolerance rule, on the GPU and the compiler at hand.

Whole models cannot be compared, since rounding grows from block to block until it hides a wrong kernel. So each
distinct call is repeated alone, with the step's shapes, strides and options, and noise for values.
"""

import hashlib
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from itertools import count, islice
from pathlib import Path

import torch

from fastfusion import backend
from fastfusion.errors import InputError
from fastfusion.kernels.runtime import launch, tuned
from fastfusion.kernels.runtime.tuned_table import platform
from fastfusion.runtime.hardware import arithmetic, gpu_is_lost
from fastfusion.verify.calls import cause
from fastfusion.verify.observed import Call, calls_of

ELEMENTS = 2**20  # of a call's first argument, or else three samples: float64 takes far more memory than the step


def first_fault(step: Callable[[], object], passes: Path) -> str | None:
    """Says which of the calls in `step` the kernels get wrong. The folder `passes` remembers those that they got right.

    `step` must be repeatable. An error that it also raises on the reference is its own, and is raised.
    """
    calls: list[Call] = []
    try:
        calls_of(step, calls)
    except (torch.OutOfMemoryError, InputError):
        raise
    except Exception as error:
        last = calls[-1].name if calls else "the model"
        _require_live_gpu(error, last)
        failure = f"{last}, or a backward pass: {cause(error)}"
    else:
        return _first_of(calls, passes)
    with backend.use_backend("reference"):
        step()
    return _first_of(calls[::-1], passes) or failure  # from the end, where the step stopped


def _first_of(calls: list[Call], passes: Path) -> str | None:
    machines = {device: _machine(device) for device in {call.device for call in calls}}
    for call in (call for call in calls if call.backend == "fused"):
        samples = max(3, ELEMENTS // max(call.sample_size, 1))
        record = passes / hashlib.sha256((machines[call.device] + call.signature(samples)).encode()).hexdigest()
        if os.access(record, os.F_OK):
            continue
        try:
            if mismatch := _mismatch(call, samples):
                return f"{call.name}: {mismatch}"
        except torch.OutOfMemoryError:  # it says nothing against the kernels
            warnings.warn(f"{call.name} is not checked: the GPU lacks the memory for float64", stacklevel=1)
        except Exception as error:  # Triton, its C compiler and its assembler each have their own
            _require_live_gpu(error, call.name)
            return f"{call.name}: {cause(error)}"
        else:
            with suppress(OSError):
                passes.mkdir(parents=True, exist_ok=True)
                record.touch()
    return None


def _mismatch(call: Call, samples: int) -> str | None:
    # A signature's second call is replayed, as in training. Where nothing is cut, the step has made the first.
    repeats = 2 if samples * call.sample_size < call.shape.numel() else 1
    with torch.enable_grad(), arithmetic(call.device, torch.float32):
        draws = (call.mismatch(samples, seed, as_observed=True) for seed in count())
        if not any(islice(draws, repeats)):
            return None
        # Once may be chance: rounding can tip one of a million scores over a ReLU's kink. A fault comes back.
        return next(filter(None, islice(draws, 2)), None)


def _machine(device: torch.device) -> str:
    """All that could change a verdict, apart from the call."""
    gpu = launch.gpu(torch.empty(0, device=device))
    versions = (version("fastfusion"), torch.__version__, torch.backends.cudnn.version())
    switches = (backend.interpreting(), backend.disabled, torch.are_deterministic_algorithms_enabled())
    return repr((gpu, platform(gpu), tuned.changes_in_use(gpu), versions, switches))


def _require_live_gpu(error: Exception, culprit: str) -> None:
    if gpu_is_lost():  # nothing more can run in this process, not even the reference
        advice = "set FASTFUSION_BACKEND=reference to train without the kernels"
        raise InputError(f"the GPU failed during the check of {culprit} ({cause(error)}); {advice}") from error
