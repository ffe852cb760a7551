"""aeon's MiniRocket and MultiRocket, with the preparation that suits them best on the training clips."""

import statistics
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold

from fastfusion.bench.accuracy.series import Preparation, as_series, preparations
from fastfusion.data import Dataset
from fastfusion.errors import InputError
from fastfusion.recipes.recipe import Recipe
from fastfusion.runs.selection import split_data

FOLDS = 3


def score_baselines(recipe: Recipe, seeds: int = 3) -> dict[str, Any]:
    """Each baseline's top-1 on the recipe's test clips, or with `test = false` on its validation clips."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*very little variation")  # as the centre of a centred skeleton has
        return _score(_classifiers(), recipe, seeds)


def _score(classifiers: Mapping[str, Any], recipe: Recipe, seeds: int) -> dict[str, Any]:
    if recipe.timeline.enabled:
        raise InputError("the baselines classify clips, not timelines")
    dataset, side = split_data(recipe, []), "test" if recipe.test else "val"
    train, scored = dataset.splits["train"], dataset.splits[side]
    modalities = [m for m in recipe.data.modalities or dataset.modalities if m != "rgb" and dataset.has(m)[train].any()]
    if not modalities:
        raise InputError(f"{dataset.origin}: the baselines read skeletons and sensors, and no training clip has either")
    if not scored.size:
        raise InputError(f"{dataset.origin}: has no {'test' if recipe.test else 'validation'} clips to score")
    how = _best_preparation(classifiers["MiniRocket"], dataset, modalities)
    known, unknown = (as_series(dataset, modalities, clips, how) for clips in (train, scored))
    results = {}
    for name, classifier in classifiers.items():
        scores, seconds = [], []
        for seed in range(recipe.seed, recipe.seed + seeds):
            started = time.process_time()
            model = classifier(random_state=seed).fit(known, dataset.labels[train])
            seconds.append(time.process_time() - started)
            scores.append(float(np.mean(model.predict(unknown) == dataset.labels[scored])))
        results[name] = {"top1": statistics.fmean(scores), "clips": len(scored), "seeds": scores}
        results[name]["seconds"] = min(seconds)  # the first fit also compiles
        if seeds > 1:
            results[name]["deviation"] = {"top1": statistics.stdev(scores)}
    return {"split": dataset.split_rule, "modalities": modalities, "preparation": how._asdict(), "baselines": results}


def _classifiers() -> Mapping[str, Any]:
    try:
        from aeon.classification.convolution_based import MiniRocketClassifier, MultiRocketClassifier
    except ImportError as error:
        raise InputError(f"the baselines need aeon ({error}): install fastfusion with its 'baselines' extra") from error
    return {"MiniRocket": MiniRocketClassifier, "MultiRocket": MultiRocketClassifier}


def _best_preparation(classifier: Any, dataset: Dataset, modalities: Sequence[str]) -> Preparation:
    """By folds of the training subjects, or of the recordings if there are not two subjects."""
    train, candidates = dataset.splits["train"], list(preparations(dataset, modalities))
    labels, groups = dataset.labels[train], dataset.recordings[train]
    if dataset.subjects is not None and len(set(dataset.subjects[train])) > 1:
        groups = dataset.subjects[train]
    count = min(FOLDS, len(set(groups)))
    splits = GroupKFold(count).split(train, groups=groups) if count > 1 else ()
    folds = [(kept, held) for kept, held in splits if len(set(labels[kept])) > 1]

    def right(how: Preparation) -> int:
        series = as_series(dataset, modalities, train, how)
        fitted = ((classifier(random_state=0).fit(series[kept], labels[kept]), held) for kept, held in folds)
        return sum(int((model.predict(series[held]) == labels[held]).sum()) for model, held in fitted)

    return max(reversed(candidates), key=right)  # a tie goes to the longest
