"""Weights taken from another run, which must mean here what they meant there."""

from collections.abc import Iterable

from torch import Tensor

from fastfusion.errors import InputError
from fastfusion.settings import flatten, require_equal
from fastfusion.tasks.base import Lender, Task

# Keys that do not change what weights compute.
_FREE_KEYS = ("contrastive_weight", "backbones_from", "weights", "frozen")
# Keys of [input.*] that do.
_INPUT_KEYS = ("stream", "normalise", "stride")


def backbone_weights(source: Lender, task: Task) -> dict[str, dict[str, Tensor]]:
    """The state of each backbone that both runs have."""
    shared = [modality for modality in task.modalities if modality in source.task.modalities]
    if source.task.recipe.task != task.recipe.task or not shared:
        raise InputError(f"{source.folder}: has no UCFFormer backbone for {' or '.join(task.modalities)}")
    try:
        _check_backbones(source.task, task, shared)
    except InputError as error:
        raise InputError(f"{source.folder}: {error}; its backbones need the same setting") from None
    prefixes = {modality: f"backbones.{modality}." for modality in shared}
    return {
        modality: {name.removeprefix(prefix): t for name, t in source.weights.items() if name.startswith(prefix)}
        for modality, prefix in prefixes.items()
    }


def check_whole_model(source: Task, task: Task) -> None:
    if source.modalities != task.modalities:
        raise InputError(f"was started with data.modalities = [{', '.join(source.modalities)}], in that order")
    _check_backbones(source, task, task.modalities)
    free = [f"model.{key}" for key in flatten(task.recipe.model) if key in _FREE_KEYS or "." in key]
    require_equal(source.recipe.model, task.recipe.model, "model.", free)


def _check_backbones(source: Task, task: Task, modalities: Iterable[str]) -> None:
    for modality in modalities:
        if _form(source, modality) != _form(task, modality):
            raise InputError(f"was started with another layout or other channels of {modality} data")
        theirs, ours = (getattr(t.recipe.model, modality) for t in (source, task))
        require_equal(theirs, ours, f"model.{modality}.", [f"model.{modality}.{key}" for key in _FREE_KEYS])
        theirs, ours = (getattr(t.recipe.input, modality) for t in (source, task))
        free = [f"input.{modality}.{key}" for key in flatten(ours) if key not in _INPUT_KEYS]
        require_equal(theirs, ours, f"input.{modality}.", free)


def _form(task: Task, modality: str) -> object:
    form = task.format
    skeleton = form.layout and (form.layout.parents, form.channels)
    return {"skeleton": skeleton, "inertial": form.inertial_channels}.get(modality)
