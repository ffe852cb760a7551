"""Loads a recipe's data and decides which clips train, validate and test, and which a finished run is scored on."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from fastfusion import data
from fastfusion.data import Dataset
from fastfusion.data.loading.progress import reading_bar
from fastfusion.data.splits import plain_number
from fastfusion.errors import InputError
from fastfusion.layouts import Layout
from fastfusion.recipes.recipe import Recipe
from fastfusion.runs.folder import SPLIT, Run
from fastfusion.runs.given_data import as_if_loaded
from fastfusion.runs.seen import seen_clips
from fastfusion.runs.split_record import SPLITS, SplitRecord
from fastfusion.tasks import task_class
from fastfusion.tasks.timeline import IDLE

_NO_CLIPS = np.empty(0, dtype=np.int64)

Data = str | Path | Dataset | None
"""A path, a dataset that is loaded already, or None for the recipe's own."""
Split = Literal["test", "validation"]
SPLIT_KEYS: dict[Split, str] = {"test": "test", "validation": "val"}


@dataclass(frozen=True)
class Selection:
    """The clips to score. `labels` count in the run's classes, which need not be the dataset's."""

    dataset: Dataset
    clips: np.ndarray
    labels: np.ndarray
    duplicated: np.ndarray  # whether each copies or overlaps a training clip (a test clip: or a validation clip)
    notes: list[str] = field(default_factory=list)

    @staticmethod
    def of_split(dataset: Dataset, split: Split) -> "Selection":
        train, validation, clips = (dataset.splits[name] for name in ("train", "val", SPLIT_KEYS[split]))
        seen = np.concatenate([train, validation]) if split == "test" else train  # validation chooses the weights
        duplicated = dataset.among(clips, dataset.hashes[seen]) | dataset.overlapping(clips, seen)
        return Selection(dataset, clips, dataset.labels[clips], duplicated)

    @property
    def names(self) -> list[str]:
        return [self.dataset.names[index] for index in self.clips]


def load_data(
    recipe: Recipe, clip_format: data.ClipFormat | None = None, layout: Layout | None = None, given: Data = None
) -> Dataset:
    """The recipe's data, with only the splits that it gives itself. `clip_format` makes it fit a saved run.

    If `given` is a dataset, it takes the place of the recipe's path.
    """
    if recipe.timeline.enabled and (isinstance(given, Dataset) or recipe.data.path is None):
        raise InputError("a timeline is read from the files of whole recordings: give --data PATH")
    if isinstance(given, Dataset):
        return as_if_loaded(given, recipe.data, task_class(recipe.task).modalities_to_load(recipe), clip_format)
    if recipe.data.path is None:
        if recipe.data.synthetic:
            for key in ("split", "split_by", "test_share", "layout", "channels", "persons", "image_size"):
                if getattr(recipe.data, key) != getattr(data.LoadOptions, key):
                    raise InputError(f"'data.{key}' does not apply to the synthetic data; give --data PATH")
            return data.synthetic()
        raise InputError("this recipe needs data: give --data PATH")
    # A format holds its layout, and a layout's file may be gone by now.
    options = load_options(recipe, None if clip_format else recipe.data.layout or layout)
    with reading_bar() if os.environ.get("RANK", "0") == "0" else nullcontext() as progress:
        return data.load(recipe.data.path, options, format=clip_format, progress=progress)


def load_options(recipe: Recipe, layout: str | Layout | None = None) -> data.LoadOptions:
    """The recipe's, with no test split held out."""
    options = {key.name: getattr(recipe.data, key.name) for key in dataclasses.fields(data.LoadOptions)}
    options["test_share"], options["layout"] = 0, layout
    options["modalities"] = task_class(recipe.task).modalities_to_load(recipe)
    return data.LoadOptions(**options)


def with_data_path(recipe: Recipe, path: Data) -> Recipe:
    """The recipe on the data at `path`, if given. The path is made absolute, so that the run finds it from anywhere."""
    if isinstance(path, Dataset):
        origin = path.origin if Path(path.origin).is_absolute() else None
        return recipe.with_changes({"data": {"path": origin, "synthetic": False}})
    if not isinstance(path, str | os.PathLike | None):
        raise InputError(f"data must be a path or a Dataset, not {type(path).__name__}; see data.from_clips for arrays")
    path = path or recipe.data.path
    if path is None:
        return recipe
    return recipe.with_changes({"data": {"path": str(Path(path).expanduser().absolute()), "synthetic": False}})


def split_data(
    recipe: Recipe,
    earlier: Sequence[SplitRecord],
    begun: SplitRecord | None = None,
    layout: Layout | None = None,
    given: Data = None,
) -> Dataset:
    """The recipe's data with the splits "train", "val" and "test". "val" may be empty.

    `earlier` are the runs that lend the first weights, and `begun` is the run itself if it is being resumed.
    `layout` holds unless the recipe states one.
    """
    dataset = load_data(recipe, layout=layout, given=given)
    if begun and "landmarks" not in begun.content and begun.has_clips_of(dataset):  # format 1 split by other rules
        return dataclasses.replace(dataset, splits=begun.clips, split_rule=begun.rule)
    splits, rule = _asked_split(recipe, dataset)
    if not splits["train"].size:
        raise InputError(f"{dataset.origin}: no clip is left to train on. {rule}")
    seen = seen_clips(earlier, dataset, recipe.data.path, splits["train"])
    for name, key in SPLIT_KEYS.items():
        clips = splits[key]
        for known, of in zip(seen, ("which", "from recordings that", "of subjects whom"), strict=True):
            if count := known[clips].sum():
                rule += f" Left out {count:,} of {len(clips):,} {name} clips, {of} the first weights learned from."
        splits[key] = clips[~np.any(seen, 0)[clips]]
    return dataclasses.replace(dataset, splits=splits, split_rule=rule)


def _asked_split(recipe: Recipe, dataset: Dataset) -> tuple[dict[str, np.ndarray], str]:
    if subjects := recipe.data.test_subjects:
        test = _clips_of_subjects(dataset, subjects, "data.test_subjects")
        (train, apart), validation = _apart(dataset, np.arange(len(dataset)), test), _NO_CLIPS
        rule = f"Testing on subjects {', '.join(subjects)} and training on the others.{apart}"
    else:
        dataset = dataset.with_test_split(recipe.data.test_share, recipe.data.split_seed)
        train, validation, test = (dataset.splits.get(name, _NO_CLIPS) for name in SPLITS)
        rule = dataset.split_rule
    if subjects := recipe.data.validation_subjects:
        available = np.union1d(train, validation)
        validation = np.intersect1d(available, _clips_of_subjects(dataset, subjects, "data.validation_subjects"))
        for subject in subjects:
            if not np.intersect1d(_clips_of_subjects(dataset, (subject,), ""), available).size:
                raise InputError(f"'data.validation_subjects': subject {subject} has no training clips to validate on")
        train, apart = _apart(dataset, available, validation)
        rule += f" Validating on subjects {', '.join(subjects)}.{apart}"
    elif recipe.validation and not validation.size:
        train, validation, how = dataset.hold_out(train, recipe.validation, recipe.data.split_seed)
        rule += f" For validation, among the training clips, {how}."
    elif recipe.validation:
        rule += " The data has validation clips of its own, which take the place of the share in 'validation'."
    return {"train": train, "val": validation, "test": test}, rule


def _apart(dataset: Dataset, clips: np.ndarray, held: np.ndarray) -> tuple[np.ndarray, str]:
    """The clips of other recordings than the held ones, and a sentence if someone else's are lost that way."""
    others = np.setdiff1d(clips, held)
    shared = np.isin(dataset.recordings[others], dataset.recordings[held])
    sentence = f" Left out {shared.sum():,} clips of other subjects in the same recordings."
    return others[~shared], sentence if shared.any() else ""


def subjects_of(dataset: Dataset, needed_by: str) -> list[str]:
    if dataset.subjects is None:
        advice = "this data names none; add a 'subject' column"
        if dataset.suspicion:
            advice = f'{dataset.suspicion.reason}; set data.split_by to "subject" to go by those names'
        raise InputError(f"{needed_by} needs each clip's subject, and {advice}")
    return sorted(set(dataset.subjects.tolist()) - {""}, key=lambda subject: (len(subject), subject))


def _clips_of_subjects(dataset: Dataset, subjects: tuple[str, ...], key: str) -> np.ndarray:
    known = subjects_of(dataset, f"'{key}'")
    if (places := places_in(known, subjects)).min() < 0:
        unknown = subjects[places.argmin()]
        raise InputError(f"'{key}': the data has no subject {unknown}; its subjects are {', '.join(known)}")
    return np.flatnonzero(np.isin(np.asarray(dataset.subjects), np.array(known)[places]))


def places_in(known: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Where each name is among the known ones, or −1. A number that is not there as written may be with other zeros."""
    places = {plain_number(name): place for place, name in enumerate(known) if name not in names}
    return np.array([known.index(name) if name in known else places.get(plain_number(name), -1) for name in names])


def records_of(lender: Run | None) -> list[SplitRecord]:
    """Of the runs that the first weights come from, as far as their folder tells."""
    return _record(lender).lineage if lender and (lender.folder / SPLIT).exists() else []


def _record(run: Run) -> SplitRecord:
    return SplitRecord.read(run.folder / SPLIT, run.task.recipe.data.path)


def select_clips(run: Run, data: Data, split: Split) -> Selection:
    """On the run's own data, the clips that it recorded. On other data, its test split, or all of it if it names none,
    less any clip that the run has seen."""
    recipe = with_data_path(run.task.recipe, data)
    dataset, record = load_data(recipe, run.task.format, given=data), _record(run)
    if record.has_clips_of(dataset):
        clips, notes = record.clips[SPLIT_KEYS[split]], [record.rule]
        duplicated = Selection.of_split(dataclasses.replace(dataset, splits=record.clips), split).duplicated
    elif split == "validation":
        raise InputError(
            f"{dataset.origin}: is not the data that {run.folder} trained on, so its validation clips are unknown"
        )
    else:
        clips, notes = _unseen_test_clips(recipe, dataset, record)
        duplicated = np.zeros(len(clips), bool)
    if not clips.size:
        raise InputError(f"{dataset.origin}: has no {split} clips for {run.folder}. {' '.join(notes)}")
    names = [IDLE if run.task.timeline and recipe.timeline.is_idle(name) else name for name in dataset.classes]
    labels = places_in(run.task.classes, names)[dataset.labels[clips]]
    if (labels < 0).any():
        unknown = dataset.classes[dataset.labels[clips][labels.argmin()]]
        raise InputError(f"{dataset.origin}: has the class '{unknown}', which {run.folder} does not know")
    return Selection(dataset, clips, labels, duplicated, [*notes, *dataset.notes, *run.task.notes(dataset, clips)])


def _unseen_test_clips(recipe: Recipe, dataset: Dataset, record: SplitRecord) -> tuple[np.ndarray, list[str]]:
    recognise = functools.partial(seen_clips, record.lineage, dataset, recipe.data.path)
    asked = set(map(plain_number, recipe.data.test_subjects))
    of_those = [] if dataset.subjects is None else [plain_number(name) in asked for name in dataset.subjects.tolist()]
    # In data that the run has seen nothing of, subjects of those names are other people.
    if any(of_those) and np.any(seen := recognise(_NO_CLIPS)):
        clips, notes = np.flatnonzero(of_those), [record.rule]
    elif dataset.split_given:
        clips, notes, seen = dataset.splits["test"], [dataset.split_rule], recognise(dataset.splits["train"])
    else:
        clips, seen = np.arange(len(dataset)), recognise(_NO_CLIPS)
        notes = ["This data names no test split, so all its clips are scored."]
    for known, of in zip(seen, ("that", "from recordings that", "of subjects whom"), strict=True):
        if count := known[clips].sum():
            notes.append(f"Left out {count:,} clips {of} the run trained or validated on.")
    clips = clips[~np.any(seen, 0)[clips]]
    known_names = {plain_number(record.subjects[clip]) for clip in record.clips["train"].tolist() if record.subjects}
    people = [] if dataset.subjects is None else dataset.subjects[clips].tolist()
    if namesakes := [name for name in people if name and plain_number(name) in known_names]:
        notes.append(
            f"The subjects of {len(namesakes):,} scored clips, such as {namesakes[0]}, have the names of subjects whom "
            "the run trained on. If they are the same people, the score is not one for new people."
        )
    return clips, notes
