"""Starts a model from another run's weights."""

from pathlib import Path

import numpy as np
from torch import nn

from fastfusion.errors import InputError
from fastfusion.training.run import SPLIT, Run, first_misfit
from fastfusion.training.split_record import SplitRecord
from fastfusion.training.task import Task


def start_from(source: Run, task: Task, model: nn.Module) -> str:
    """Loads every weight but the last layer's, where only classes of the same name carry over. Says what it did."""
    layouts = source.task.format.layout, task.format.layout
    if (source.task.recipe.task, source.task.format.channels) != (task.recipe.task, task.format.channels) or (
        None not in layouts and len({layout.parents for layout in layouts if layout}) > 1
    ):
        raise InputError(f"{source.folder}: has another model family, joint layout or channels than this run")
    weights, new = dict(source.weights), model.state_dict()
    shared = [name for name in task.classes if name in source.task.classes]
    rows, source_rows = ([classes.index(name) for name in shared] for classes in (task.classes, source.task.classes))
    for key in (key for key in new if key.startswith(f"{task.head}.")):
        if key in weights and weights[key].shape[1:] == new[key].shape[1:]:
            new[key][rows] = weights[key][source_rows]
            weights[key] = new[key]
    if name := first_misfit(new, weights):
        raise InputError(
            f"{source.folder}: its model differs from this recipe's, first at '{name}'; copy its [model] keys"
        )
    model.load_state_dict(weights)
    return f"Starting from {source.folder}, which knows {len(shared)} of these {len(task.classes)} classes."


def clips_seen_by(source: str, digests: np.ndarray) -> int:
    """How many of these clips the run `source` learned from, as far as its folder tells."""
    record = Path(source).expanduser() / SPLIT
    return int(SplitRecord.read(record).has_seen(digests).sum()) if record.exists() else 0
