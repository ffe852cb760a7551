"""The evaluations of several folds as one, in which each clip is judged by the run that never saw its subject."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from fastfusion.inference.evaluation import Evaluation
from fastfusion.inference.timelines.evaluation import TimelineEvaluation


def pool(folds: Iterable[Evaluation | TimelineEvaluation]) -> Evaluation | TimelineEvaluation:
    """The folds are of one dataset, of which only the first fold's copy is kept."""
    remaining = iter(folds)
    pooled = next(remaining)
    for fold in remaining:
        if isinstance(pooled, Evaluation) and isinstance(fold, Evaluation):
            pooled = _joined(pooled, fold)
        elif isinstance(pooled, TimelineEvaluation) and isinstance(fold, TimelineEvaluation):
            pooled = replace(pooled, recordings=pooled.recordings + fold.recordings)
    return pooled


def _joined(first: Evaluation, second: Evaluation) -> Evaluation:
    selections = first.selection, second.selection
    rows: dict[str, Any] = {
        key: np.concatenate([getattr(own, key) for own in selections]) for key in ("clips", "labels", "duplicated")
    }
    ablated = {
        name: np.concatenate([logits, second.ablated_logits[name]])
        for name, logits in first.ablated_logits.items()
        if name in second.ablated_logits
    }
    logits, selection = np.concatenate([first.logits, second.logits]), replace(first.selection, notes=[], **rows)
    return Evaluation(first.classes, selection, logits, ablated, [*first.reasons, *second.reasons])
