"""Training, evaluation, prediction and export, for every model family through one loop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastfusion.inference.evaluation import Evaluation, evaluate
    from fastfusion.inference.export import export_onnx
    from fastfusion.inference.predictor import Prediction, Predictor
    from fastfusion.inference.streaming import SlidingWindow, Span, merge_spans
    from fastfusion.recipes.recipe import Recipe
    from fastfusion.runs.folder import Run
    from fastfusion.runtime.graphs import Graphed
    from fastfusion.tasks import load_recipe
    from fastfusion.training.experiments.ablation import ablate
    from fastfusion.training.experiments.series import train

__all__ = [
    "Evaluation",
    "Graphed",
    "Prediction",
    "Predictor",
    "Recipe",
    "Run",
    "SlidingWindow",
    "Span",
    "ablate",
    "evaluate",
    "export_onnx",
    "load_recipe",
    "merge_spans",
    "train",
]

# Cheapest first: a predictor does not load the training loop, nor `--help` PyTorch.
_MODULES = (
    "runtime.graphs",
    "tasks",
    "runs.folder",
    "inference.predictor",
    "inference.streaming",
    "inference.evaluation",
    "inference.export",
    "training.experiments.series",
    "training.experiments.ablation",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        modules = (import_module(f"fastfusion.{module}") for module in _MODULES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
