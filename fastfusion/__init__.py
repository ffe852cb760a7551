"""Fused Triton kernels and a C++/CUDA skeleton sampler for human action recognition."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastfusion.backend import use_backend

if TYPE_CHECKING:
    from fastfusion import data, models, nn, ops, reference
    from fastfusion.conversion import convert, register_with_transformers, revert
    from fastfusion.estimator import ActionClassifier

__all__ = [
    "ActionClassifier",
    "convert",
    "data",
    "models",
    "nn",
    "ops",
    "reference",
    "register_with_transformers",
    "revert",
    "use_backend",
]


def __getattr__(name: str) -> Any:
    # Subpackages load on first use, so that the operators do not pay for the readers or the models.
    if name in ("convert", "revert", "register_with_transformers"):
        return getattr(import_module(f"{__name__}.conversion"), name)
    if name == "ActionClassifier":
        return import_module(f"{__name__}.estimator").ActionClassifier
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
