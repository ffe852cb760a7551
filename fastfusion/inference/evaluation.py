"""Scores a run, or an ensemble of runs, on clips that it did not train on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from fastfusion.errors import InputError
from fastfusion.inference import metrics
from fastfusion.inference.classifier import Ensemble, first_reasons, without_label
from fastfusion.inference.predictor import Predictor
from fastfusion.inference.timelines.evaluation import TimelineEvaluation, evaluate_timelines
from fastfusion.runs.folder import Run, open_runs
from fastfusion.runs.selection import SPLIT_KEYS, Data, Selection, Split, select_clips
from fastfusion.runtime.distributed import World, join_world
from fastfusion.runtime.hardware import Precision
from fastfusion.settings import check_choice


@dataclass(frozen=True)
class Evaluation:
    classes: tuple[str, ...]
    selection: Selection
    logits: np.ndarray
    ablated_logits: dict[str, np.ndarray]
    reasons: Sequence[str | None] = ()  # for each clip, why `predict` gives it no label

    @property
    def notes(self) -> list[str]:
        return self.selection.notes

    def scores(self) -> dict[str, Any]:
        labels, original = self.selection.labels, ~self.selection.duplicated
        scores: dict[str, Any] = metrics.score(self.logits, labels)
        scores["top1_low"], scores["top1_high"] = metrics.interval(scores["top1"], len(labels))
        if original.any() and not original.all():
            scores["without_duplicates"] = metrics.score(self.logits[original], labels[original])
        if self.ablated_logits:
            scores["ablations"] = {name: metrics.score(logits, labels) for name, logits in self.ablated_logits.items()}
        return scores

    def predictions(self) -> list[dict[str, str | None]]:
        rows: list[dict[str, str | None]] = []
        best = self.logits.argmax(axis=1)
        for name, truth, label, reason in zip_longest(self.selection.names, self.selection.labels, best, self.reasons):
            rows.append({"clip": name, "truth": self.classes[truth], "label": self.classes[label]})
            if reason:
                rows[-1] |= {"label": None, "reason": reason, "likeliest": self.classes[label]}
        return rows


def evaluate(
    runs: str | Path | Sequence[str | Path],
    data: Data = None,
    *,
    split: Split = "test",
    device: str = "auto",
    precision: Precision = "float32",
) -> Evaluation | TimelineEvaluation:
    """Scores one run, or the ensemble of several, on the data that it trained on or on `data`.

    A timeline run is scored on whole recordings. Under `torchrun` the processes share the clips, and each returns
    the whole result.
    """
    check_choice("split", split, SPLIT_KEYS)
    opened = open_runs([runs] if isinstance(runs, str | Path) else runs)
    with join_world(device) as world:
        return evaluate_runs(opened, data, split, world, precision, mend=data is not None)


def evaluate_runs(
    runs: list[Run], data: Data, split: Split, world: World, precision: Precision, *, mend: bool = False
) -> Evaluation | TimelineEvaluation:
    """Every clip is scored by its likeliest class, so that no score gains from leaving out the hard ones.

    Without `mend` the clips stay as the run's own test saw them.
    """
    predictor = Predictor(*runs, device=str(world.device), precision=precision)
    selections = [select_clips(run, data, split) for run in runs]
    for run, selection in zip(runs, selections, strict=True):
        if selection.names != selections[0].names:
            raise InputError(
                f"{run.folder}: its {split} clips differ from those of {runs[0].folder}, "
                "so one may have trained on the other's"
            )
    if runs[0].task.timeline:
        fullest = max(selections, key=lambda selection: len(selection.dataset.modalities))
        return evaluate_timelines(predictor, fullest, world)
    screened = [run.task.profile.screen(s.dataset, s.clips, mend=mend) for run, s in zip(runs, selections, strict=True)]
    reasons = first_reasons([own for _, own in screened])
    notes = [*selections[0].notes, *screened[0][0].notes[len(selections[0].dataset.notes) :]]
    if summary := without_label(reasons, "clip"):
        notes += [summary, "The scores count such a clip by its likeliest class."]
    selections = [replace(s, dataset=mended, notes=notes) for s, (mended, _) in zip(selections, screened, strict=True)]
    return replace(evaluate_selections(predictor.ensemble, selections, world), reasons=reasons)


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
