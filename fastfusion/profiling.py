"""nvtx ranges for Nsight Systems, switched on by FASTFUSION_NVTX=1."""

import os
from contextlib import AbstractContextManager, nullcontext

import torch

ENABLED = os.environ.get("FASTFUSION_NVTX") == "1"
if ENABLED:
    import nvtx


def annotate(name: str) -> AbstractContextManager[object]:
    """A named range in the "fastfusion" domain; nothing while profiling is off."""
    if ENABLED and not torch.compiler.is_compiling():
        return nvtx.annotate(name, domain="fastfusion")
    return nullcontext()
