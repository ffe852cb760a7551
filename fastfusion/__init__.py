"""Fused Triton kernels and a C++/CUDA skeleton sampler for human action recognition."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from fastfusion.backend import use_backend

if TYPE_CHECKING:
    from fastfusion import data, models, nn, ops, reference

__all__ = ["data", "models", "nn", "ops", "reference", "use_backend"]


def __getattr__(name: str) -> ModuleType:
    # Subpackages load on first use, so that the operators do not pay for the readers or the models.
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
