"""Loads a recipe's data and decides which clips train, validate and test, and which a finished run is scored on."""

import dataclasses
import os
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from fastfusion import data
from fastfusion.data import Dataset
from fastfusion.data.loading.progress import reading_bar
from fastfusion.errors import InputError
from fastfusion.recipes.recipe import Recipe
from fastfusion.runs.folder import SPLIT, Run
from fastfusion.runs.split_record import SplitRecord, fingerprint
from fastfusion.tasks import task_class

_NO_CLIPS = np.empty(0, dtype=np.int64)
Split = Literal["test", "validation"]
SPLIT_KEYS: dict[Split, str] = {"test": "test", "validation": "val"}


@dataclass(frozen=True)
class Selection:
    """The clips to score. `labels` count in the run's classes, which need not be the dataset's."""

    dataset: Dataset
    clips: np.ndarray
    labels: np.ndarray
    duplicated: np.ndarray  # for each clip, whether it copies a training clip (a test clip: or a validation clip)
    notes: list[str] = field(default_factory=list)

    @staticmethod
    def of_split(dataset: Dataset, split: Split) -> "Selection":
        train, validation, clips = (dataset.splits[name] for name in ("train", "val", SPLIT_KEYS[split]))
        seen = np.concatenate([train, validation]) if split == "test" else train  # validation chooses the weights
        return Selection(dataset, clips, dataset.labels[clips], dataset.among(clips, dataset.hashes[seen]))

    @property
    def names(self) -> list[str]:
        return [self.dataset.names[index] for index in self.clips]


def load_data(recipe: Recipe, clip_format: data.ClipFormat | None = None) -> Dataset:
    """The recipe's data, split as the data itself says. `clip_format` makes it fit a saved run."""
    if recipe.data.path is None:
        if recipe.data.synthetic:
            for key in ("split", "test_share", "layout", "channels", "persons", "image_size"):
                if getattr(recipe.data, key) != getattr(data.LoadOptions, key):
                    raise InputError(f"'data.{key}' does not apply to the synthetic data; give --data PATH")
            return data.synthetic()
        raise InputError("this recipe needs data: give --data PATH")
    options = {key.name: getattr(recipe.data, key.name) for key in dataclasses.fields(data.LoadOptions)}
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


def apply_split(recipe: Recipe, dataset: Dataset) -> Dataset:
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


def subjects_of(dataset: Dataset, needed_by: str) -> list[str]:
    if dataset.subjects is None:
        raise InputError(f"{needed_by} needs each clip's subject, and this data names none; add a 'subject' column")
    return sorted(set(dataset.subjects.tolist()), key=lambda subject: (len(subject), subject))


def clips_of_subjects(dataset: Dataset, subjects: tuple[str, ...], key: str) -> np.ndarray:
    known = subjects_of(dataset, f"'{key}'")
    if unknown := [subject for subject in subjects if subject not in known]:
        raise InputError(f"'{key}': the data has no subject {unknown[0]}; its subjects are {', '.join(known)}")
    return np.flatnonzero(np.isin(np.asarray(dataset.subjects), subjects))


def seen_by(lender: Run | None) -> np.ndarray:
    """Content hashes of the clips that the first weights have learned from, as far as their folder tells."""
    if lender is None or not (lender.folder / SPLIT).exists():
        return np.empty(0, np.uint64)
    return np.unique(SplitRecord.read(lender.folder / SPLIT).seen)


def withhold_seen(dataset: Dataset, seen: np.ndarray) -> Dataset:
    """The dataset without the validation and test clips that are among `seen`."""
    splits, rule = dict(dataset.splits), dataset.split_rule
    for split, name in (("val", "validation"), ("test", "test")):
        if (known := dataset.among(splits[split], seen)).any():
            splits[split] = splits[split][~known]
            rule += f" Left out {known.sum():,} of {len(known):,} {name} clips, which the first weights learned from."
    return dataclasses.replace(dataset, splits=splits, split_rule=rule)


def select_clips(run: Run, data: str | Path | None, split: Split) -> Selection:
    """On the run's own data, the clips that it recorded. On other data, its test split, or all of it if it names none,
    less any clip that the run has seen."""
    recipe = with_data_path(run.task.recipe, data)
    source = recipe.data.path or "the synthetic data"
    dataset = load_data(recipe, run.task.format)
    record = SplitRecord.read(run.folder / SPLIT)
    if record.fingerprint == fingerprint(dataset):
        clips, notes = record.clips[SPLIT_KEYS[split]], [record.rule]
    elif split == "validation":
        raise InputError(f"{source}: is not the data that {run.folder} trained on, so its validation clips are unknown")
    else:
        clips, notes = _unseen_test_clips(run, dataset, record)
    if not clips.size:
        raise InputError(f"{source}: has no {split} clips for {run.folder}. {' '.join(notes)}")
    numbers = np.array([run.task.classes.index(c) if c in run.task.classes else -1 for c in dataset.classes])
    labels = numbers[dataset.labels[clips]]
    if (labels < 0).any():
        unknown = dataset.classes[dataset.labels[clips][labels.argmin()]]
        raise InputError(f"{source}: has the class '{unknown}', which {run.folder} does not know")
    duplicated = dataset.among(clips, record.seen if split == "test" else record.trained)
    return Selection(dataset, clips, labels, duplicated, [*notes, *dataset.notes, *run.task.notes(dataset, clips)])


def _unseen_test_clips(run: Run, dataset: Dataset, record: SplitRecord) -> tuple[np.ndarray, list[str]]:
    subjects = run.task.recipe.data.test_subjects
    if subjects and dataset.subjects is not None and np.isin(dataset.subjects, subjects).any():
        clips, notes = np.flatnonzero(np.isin(dataset.subjects, subjects)), [record.rule]
    elif dataset.split_given:
        clips, notes = dataset.splits["test"], [dataset.split_rule]
    else:
        clips, notes = np.arange(len(dataset)), ["This data names no test split, so all its clips are scored."]
    seen = dataset.among(clips, record.seen)
    if seen.any():
        notes.append(f"Left out {seen.sum():,} clips that the run trained or validated on.")
    return clips[~seen], notes
