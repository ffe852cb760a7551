"""One task for each family of models: how it meets the training loop, the evaluator and the exporter."""

from collections.abc import Iterable
from pathlib import Path

from fastfusion.errors import InputError
from fastfusion.models.registry import skeleton_model
from fastfusion.recipes.layers import read_layers
from fastfusion.recipes.recipe import Recipe, build_recipe
from fastfusion.tasks.base import Task
from fastfusion.tasks.multimodal import UCFFormerTask
from fastfusion.tasks.skeleton import SkeletonTask


def task_class(name: str) -> type[Task]:
    """Besides UCFFormer, each registered skeleton model is a task."""
    if name == "ucfformer":
        return UCFFormerTask
    skeleton_model(name, others=["ucfformer"])
    return SkeletonTask


def load_recipe(source: str | Path, overrides: Iterable[str] = ()) -> Recipe:
    """`source` is a shipped recipe's name or a TOML file, and each override has the form `optimizer.lr=0.05`."""
    layers = read_layers(source, overrides)
    try:
        return build_recipe(layers, lambda name: task_class(name).tables(name))
    except InputError as error:
        raise InputError(f"{source}{' with --set' if layers[-1] else ''}: {error}") from None
