"""A dataset that is already in memory, standing in for the path that a recipe would load."""

from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any

import numpy as np

from fastfusion.data import MODALITIES, ClipFormat, Dataset, LoadOptions
from fastfusion.errors import InputError
from fastfusion.settings import toml_value

_FORMAT_KEYS = sorted({key.name for key in fields(LoadOptions)} & {key.name for key in fields(ClipFormat)})
_WITHOUT: dict[str, dict[str, Any]] = {
    "skeleton": {"layout": None},
    "inertial": {"inertial_channels": 0, "sensors": (), "sensor_units": (), "inertial_clock": False},
}


def as_if_loaded(
    dataset: Dataset, options: LoadOptions, modalities: Collection[str] | None, clip_format: ClipFormat | None
) -> Dataset:
    """The dataset with these modalities alone, and with the splits that it has.

    Its clips are cleaned already, so options or a format that would have read them otherwise are refused.
    """
    wanted = modalities or dataset.modalities
    present = np.array([dataset.has(modality) for modality in wanted])
    usable = present.sum(0) >= (len(wanted) if options.complete_only else 1)
    if not usable.any():
        needed = (" and " if options.complete_only else " or ").join(wanted)
        raise InputError(f"{dataset.origin}: no clip has {needed}; it holds {' and '.join(dataset.modalities)}")
    form = _only(dataset.format, wanted)
    if clip_format is None:
        _check_options(dataset, options)
    elif form != _only(clip_format, wanted):
        raise InputError(
            f"{dataset.origin}: was cleaned in another way than the run's clips; "
            "read it with format=training.Run.open(run).task.format"
        )
    left_out = [f"{(~usable).sum():,} clips were left out for lack of a modality."] * (not usable.all())
    splits = {side: np.asarray(clips, np.int64) for side, clips in dataset.splits.items()}
    splits = {side: clips[usable[clips]] for side, clips in splits.items()}
    return replace(
        dataset,
        format=form,
        skeleton=dataset.skeleton if "skeleton" in wanted else None,
        inertial=dataset.inertial if "inertial" in wanted else None,
        videos=dataset.videos if "rgb" in wanted else None,
        hashes=dataset.hashes * np.array([modality in wanted for modality in MODALITIES]),
        splits=splits,
        split_given=bool(len(splits.get("test", ()))),
        split_by=options.split_by or dataset.split_by,
        notes=[*dataset.notes, *left_out],
    )


def _only(form: ClipFormat, modalities: Collection[str]) -> ClipFormat:
    for modality in _WITHOUT.keys() - set(modalities):
        form = replace(form, **_WITHOUT[modality])
    return form


def _check_options(dataset: Dataset, options: LoadOptions) -> None:
    for key in _FORMAT_KEYS:
        stated = options.resolved_layout() if key == "layout" else getattr(options, key)
        if stated not in (getattr(LoadOptions, key), getattr(dataset.format, key)):
            raise InputError(
                f"{dataset.origin}: was not read with the recipe's data.{key} = {toml_value(getattr(options, key))}; "
                "give that option where the dataset is made"
            )
