"""Loads a recipe's data and decides which clips train, validate and test."""

import dataclasses
import os
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from fastfusion import data
from fastfusion.data.loading.progress import reading_bar
from fastfusion.errors import InputError
from fastfusion.recipes.recipe import Recipe
from fastfusion.tasks import task_class

_NO_CLIPS = np.empty(0, dtype=np.int64)


def load_data(recipe: Recipe, clip_format: data.ClipFormat | None = None) -> data.Dataset:
    """The recipe's data, split as the data itself says. `clip_format` makes it fit a saved run."""
    if recipe.data.path is None:
        if recipe.data.synthetic:
            for key in ("split", "test_share", "layout", "channels", "persons", "image_size"):
                if getattr(recipe.data, key) != getattr(data.LoadOptions, key):
                    raise InputError(f"'data.{key}' does not apply to the synthetic data; give --data PATH")
            return data.synthetic()
        raise InputError("this recipe needs data: give --data PATH")
    options = {field.name: getattr(recipe.data, field.name) for field in dataclasses.fields(data.LoadOptions)}
    options["modalities"] = task_class(recipe.task).modalities_to_load(recipe)
    if clip_format is not None:
        options["layout"] = None  # the format holds it, and a layout's file may be gone by now
    with reading_bar() if os.environ.get("RANK", "0") == "0" else nullcontext() as progress:
        return data.load(recipe.data.path, format=clip_format, progress=progress, **options)


def with_data_path(recipe: Recipe, path: str | Path | None) -> Recipe:
    """The recipe on the data at `path`, if given. The path is made absolute, so that the run finds it from anywhere."""
    path = path or recipe.data.path
    if path is None:
        return recipe
    return recipe.with_changes({"data": {"path": str(Path(path).expanduser().absolute()), "synthetic": False}})


def apply_split(recipe: Recipe, dataset: data.Dataset) -> data.Dataset:
    """The dataset with the splits "train", "val" and "test" that the recipe asks for. "val" may be empty."""
    train, validation, test = (dataset.splits.get(name, _NO_CLIPS) for name in ("train", "val", "test"))
    rule = dataset.split_rule
    if subjects := recipe.data.test_subjects:
        test = clips_of_subjects(dataset, subjects, "data.test_subjects")
        train, validation = np.setdiff1d(np.arange(len(dataset)), test), _NO_CLIPS
        rule = f"Testing on subjects {', '.join(subjects)} and training on the others."
    if subjects := recipe.data.validation_subjects:
        available = np.union1d(train, validation)
        chosen = clips_of_subjects(dataset, subjects, "data.validation_subjects")
        for subject in subjects:
            if not np.intersect1d(clips_of_subjects(dataset, (subject,), ""), available).size:
                raise InputError(f"'data.validation_subjects': subject {subject} has no training clips to validate on")
        train, validation = np.setdiff1d(available, chosen), np.intersect1d(available, chosen)
        rule += f" Validating on subjects {', '.join(subjects)}."
    elif recipe.validation and not validation.size:
        train, validation, how = dataset.hold_out(train, recipe.validation, recipe.data.split_seed)
        rule += f" For validation, among the training clips, {how}."
    elif recipe.validation:
        rule += " The data has validation clips of its own, which take the place of the share in 'validation'."
    if not train.size:
        raise InputError(f"{recipe.data.path or 'the data'}: no clip is left to train on. {rule}")
    return dataclasses.replace(dataset, splits={"train": train, "val": validation, "test": test}, split_rule=rule)


def subjects_of(dataset: data.Dataset, needed_by: str) -> list[str]:
    if dataset.subjects is None:
        raise InputError(f"{needed_by} needs each clip's subject, and this data names none; add a 'subject' column")
    return sorted(set(dataset.subjects.tolist()), key=lambda subject: (len(subject), subject))


def clips_of_subjects(dataset: data.Dataset, subjects: tuple[str, ...], key: str) -> np.ndarray:
    known = subjects_of(dataset, f"'{key}'")
    if unknown := [subject for subject in subjects if subject not in known]:
        raise InputError(f"'{key}': the data has no subject {unknown[0]}; its subjects are {', '.join(known)}")
    return np.flatnonzero(np.isin(np.asarray(dataset.subjects), subjects))
