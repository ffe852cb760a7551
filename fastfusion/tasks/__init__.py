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

TASKS: dict[str, type[Task]] = {"ucfformer": UCFFormerTask}
"""Besides these, each registered skeleton model is a task."""


def task_class(name: str) -> type[Task]:
    if name in TASKS:
        return TASKS[name]
    skeleton_model(name, others=TASKS)
    return SkeletonTask


def load_recipe(source: str | Path, overrides: Iterable[str] = ()) -> Recipe:
    """`source` is a shipped recipe's name or a TOML file, and each override has the form `optimizer.lr=0.05`."""
    layers = read_layers(source, overrides)
    try:
        return build_recipe(layers, lambda name: task_class(name).tables(name))
    except InputError as error:
        raise InputError(f"{source}{' with --set' if layers[-1] else ''}: {error}") from None
