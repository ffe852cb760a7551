"""Weights taken from another run, which must mean here what they meant there."""

from typing import Any

from torch import Tensor

from fastfusion.data import MODALITIES
from fastfusion.errors import InputError
from fastfusion.settings import first_difference, flatten
from fastfusion.tasks.base import Task, Trained

# Keys that do not change what weights compute.
_FREE_KEYS = {"model.contrastive_weight", "model.backbones_from", "model.rgb.weights"}
_FREE_KEYS |= {f"model.{modality}.frozen" for modality in MODALITIES}
# Keys of [input.*] that do.
_INPUT_KEYS = ("stream", "normalise", "stride", "overview")


def meaning(task: Task, of_any_task: dict[str, Any]) -> dict[str, Any]:
    """`of_any_task` with the keys of [input] that count, and without the free ones and those of unread modalities."""
    windows = {key: v for key, v in flatten(task.recipe.input, "input.").items() if key.endswith(_INPUT_KEYS)}
    unread = [modality for modality in MODALITIES if modality not in task.modalities]
    return {key: v for key, v in (of_any_task | windows).items() if key not in _FREE_KEYS and _table(key) not in unread}


def backbone_weights(lender: Trained, task: Task) -> dict[str, dict[str, Tensor]]:
    """The state of each backbone that both runs have."""
    shared = [modality for modality in task.modalities if modality in lender.task.modalities]
    if lender.task.recipe.task != task.recipe.task or not shared:
        raise InputError(f"{lender.folder}: has no UCFFormer backbone for {' or '.join(task.modalities)}")
    needed = {key: value for key, value in task.meaning().items() if _table(key) in shared}
    if difference := first_difference(lender.task.meaning(), needed):
        raise InputError(f"{lender.folder}: was started with {difference}; its backbones need the same setting")
    prefixes = {modality: f"backbones.{modality}." for modality in shared}
    return {
        modality: {name.removeprefix(prefix): t for name, t in lender.weights.items() if name.startswith(prefix)}
        for modality, prefix in prefixes.items()
    }


def _table(key: str) -> str:
    """Such as "rgb" of "model.rgb.frozen"."""
    return key.partition(".")[2].partition(".")[0]
