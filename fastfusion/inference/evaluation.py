"""Scores a run, or an ensemble of runs, on clips that it did not train on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fastfusion.data import Dataset
from fastfusion.errors import InputError
from fastfusion.inference import metrics
from fastfusion.inference.classifier import Ensemble
from fastfusion.runs.folder import SPLIT, Run, open_runs
from fastfusion.runs.selection import load_data, with_data_path
from fastfusion.runs.split_record import SplitRecord, fingerprint
from fastfusion.runtime.distributed import World, join_world
from fastfusion.runtime.hardware import Precision, choose_dtype
from fastfusion.settings import check_choice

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
        clips = dataset.splits[SPLIT_KEYS[split]]
        return Selection(dataset, clips, dataset.labels[clips], dataset.copies_of_seen_clips(SPLIT_KEYS[split]))

    @property
    def names(self) -> list[str]:
        return [self.dataset.names[index] for index in self.clips]


@dataclass(frozen=True)
class Evaluation:
    classes: tuple[str, ...]
    selection: Selection
    logits: np.ndarray
    ablated_logits: dict[str, np.ndarray]

    def scores(self) -> dict[str, Any]:
        labels, original = self.selection.labels, ~self.selection.duplicated
        scores: dict[str, Any] = metrics.score(self.logits, labels)
        if original.any() and not original.all():
            scores["without_duplicates"] = metrics.score(self.logits[original], labels[original])
        if self.ablated_logits:
            scores["ablations"] = {name: metrics.score(logits, labels) for name, logits in self.ablated_logits.items()}
        return scores

    def predictions(self) -> list[dict[str, str]]:
        rows = zip(self.selection.names, self.selection.labels, self.logits.argmax(axis=1), strict=True)
        return [
            {"clip": name, "truth": self.classes[truth], "label": self.classes[label]} for name, truth, label in rows
        ]


def evaluate(
    runs: str | Path | Sequence[str | Path],
    data: str | Path | None = None,
    *,
    split: Split = "test",
    device: str = "auto",
    precision: Precision = "float32",
) -> Evaluation:
    """Scores one run, or the ensemble of several, on the data that it trained on or on `data`.

    Under `torchrun` the processes share the clips, and each returns the whole result.
    """
    check_choice("split", split, SPLIT_KEYS)
    opened = open_runs([runs] if isinstance(runs, str | Path) else runs)
    with join_world(device) as world:
        return evaluate_runs(opened, data, split, world, precision)


def evaluate_runs(
    runs: list[Run], data: str | Path | None, split: Split, world: World, precision: Precision
) -> Evaluation:
    ensemble = Ensemble(runs, world.device, choose_dtype(precision, world.device))
    selections = [select_clips(run, data, split) for run in runs]
    for run, selection in zip(runs, selections, strict=True):
        if selection.names != selections[0].names:
            raise InputError(
                f"{run.folder}: its {split} clips differ from those of {runs[0].folder}, "
                "so one may have trained on the other's"
            )
    return evaluate_selections(ensemble, selections, world)


def evaluate_selections(ensemble: Ensemble, selections: list[Selection], world: World) -> Evaluation:
    """Each member reads its own selection, of the same clips."""
    ablations = list(dict.fromkeys(name for member in ensemble.members for name in member.task.ablations()))
    whole, ablated = [], {name: list[np.ndarray | None]() for name in ablations}
    for member, selection in zip(ensemble.members, selections, strict=True):
        feed = member.feed(selection.dataset)
        whole.append(member.shared_logits(feed, selection.clips, world))
        for name, logits in ablated.items():
            if change := member.task.ablations().get(name):
                logits.append(member.shared_logits(feed, selection.clips, world, change))
            else:  # a member that reads only the removed modality has nothing left to say
                logits.append(None if name.removeprefix("without ") in member.task.modalities else whole[-1])
    combined = {name: ensemble.combine(logits) for name, logits in ablated.items()}
    return Evaluation(ensemble.classes, selections[0], ensemble.combine(whole), combined)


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
