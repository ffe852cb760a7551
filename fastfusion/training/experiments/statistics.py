"""Scores of a series of runs, and whether two series differ."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from scipy.special import stdtrit  # scipy.stats would slow the start of every run

_AVERAGED: tuple[str, ...] = ("top1", "top5", "macro_f1", "loss")
_AVERAGED += ("segment_f1", "segment_precision", "segment_recall", "frame_accuracy", "false_alarms_per_minute")
CONFIDENCE = 0.95


def mean_and_deviation(scores: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each member counts once, and the deviation is the sample's (n − 1). Inner tables that all have are kept."""
    inner = [key for key in scores[0] if key != "deviation" and all(isinstance(s.get(key), Mapping) for s in scores)]
    summary: dict[str, Any] = {key: mean_and_deviation([score[key] for score in scores]) for key in inner}
    if keys := [key for key in _AVERAGED if isinstance(scores[0].get(key), float)]:
        summary |= {key: statistics.fmean(score[key] for score in scores) for key in keys}
        summary["deviation"] = {key: statistics.stdev(score[key] for score in scores) for key in keys}
    return summary


def difference(values: Sequence[float], baseline: Sequence[float], clips: int) -> dict[str, Any]:
    """Between the mean accuracies of two sets of seeds, with half of Welch's interval, if there are several."""
    mean = statistics.fmean(values) - statistics.fmean(baseline)
    if min(len(values), len(baseline)) < 2:
        return {"mean": mean, "margin": None}
    # An accuracy moves in steps of one clip, so a few seeds can agree exactly by chance.
    errors = [max(statistics.variance(side), clips**-2 / 4) / len(side) for side in (values, baseline)]
    freedom = sum(errors) ** 2 / sum(e**2 / (len(side) - 1) for e, side in zip(errors, (values, baseline), strict=True))
    return {"mean": mean, "margin": float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(sum(errors))}
