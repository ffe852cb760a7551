"""The peers that `torch.compile` builds, which a run may have to do without."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from fastfusion.bench.harness.machine import ON_GPU

# Inductor fuses row and column sums by default, which is one suspect for the wrong gradients that we saw.
WITHOUT_MIXED_REDUCTIONS = {"triton.mix_order_reduction": False}

wanted = True
"""Unset where there is no time to compile."""


def compiler_options(options: dict[str, Any] | None = None) -> dict[str, Any]:
    """For `torch.compile`: one graph, for exactly the shapes of its first call."""
    return {"dynamic": False, "fullgraph": True, "options": options or None}


def compiled(function: Callable[..., Any], options: dict[str, Any] | None = None) -> Callable[..., Any]:
    return torch.compile(function, **compiler_options(options))


def is_compiled(contender: str) -> bool:
    return contender.startswith(("compiled", "Flex"))


@cache
def _has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        return bool(get_cpp_compiler())
    except RuntimeError:
        return False


def obstacle(contender: str = "compiled") -> str:
    """Why this contender is not run, if it is not."""
    if not is_compiled(contender):
        return ""
    if not wanted:
        return "left out to save time"
    return "" if ON_GPU or _has_cpp_compiler() else "torch.compile finds no C++ compiler"
