"""The decoder's settings: what the training labels say of lengths and order, and what recordings must choose."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastfusion.inference.timelines.scores import score_recordings
from fastfusion.inference.timelines.segmenter import Segmenter
from fastfusion.inference.timelines.truth import Truth
from fastfusion.inference.windows import Rates

# The first of each is the usual value.
CHOICES = {
    "evidence": (0.5, 0.25, 1.0),
    "switch_cost": (0.0, -2.0, 2.0, 5.0),
    "idle_bonus": (0.5, -0.5, 1.5, 2.5),
    "threshold": (0.0, 0.4, 0.6),
}
_NARROWEST_SPREAD = 0.3  # of a length's logarithm; new people differ more than a few training subjects do
_LEAST_GAIN = 0.01  # for which a usual value is left
_ENOUGH_SEGMENTS, _MOST_STEPS = 160, 8000


def learn_decoding(truths: Sequence[Truth], rates: Rates, actions: int, stride: int, states: np.ndarray) -> dict:
    """`states` are those of the training windows, each as often as it is drawn."""
    lengths: list[list[float]] = [[] for _ in range(actions)]
    # Every order starts with a count of one, so that none is impossible.
    follows = np.ones((1 + actions, 1 + actions))
    for truth in truths:
        kinds, reached = [0], truth.first
        steps = truth.bounds / (stride * rates.pace(truth.timeline))
        for action, (start, end) in zip(truth.actions.tolist(), steps.tolist(), strict=True):
            lengths[action].append(np.log(end - start))
            kinds += [0, action + 1] if start - reached >= 1 else [action + 1]
            reached = end
        for pair in itertools.pairwise([*kinds, 0]):
            follows[pair] += 1
    follows[0, 0] = 0
    return {
        "shares": (np.bincount(states, minlength=1 + 3 * actions) / len(states)).tolist(),
        "lengths": [float(np.exp(np.median(own or [0]))) for own in lengths],
        "spreads": [max(float(np.std(own or [0])), _NARROWEST_SPREAD) for own in lengths],
        "follows": (follows / follows.sum(1, keepdims=True)).tolist(),
        **{key: values[0] for key, values in CHOICES.items()},
    }


def choose_decoding(segmenter: Segmenter, truths: Sequence[Truth]) -> dict[str, Any]:
    """Tries each of `CHOICES` in turn. The network runs once, and only the decoder is repeated."""
    truths = _enough(truths, lambda truth: segmenter.plan.stride * segmenter.rates.pace(truth.timeline))
    scanned = [(truth, segmenter.steps(truth.timeline, truth.first, truth.last)) for truth in truths]

    def merit(decoding: dict[str, Any]) -> float:
        names = segmenter.plan.actions
        scores = score_recordings([truth.against(segmenter.actions(own, decoding), names) for truth, own in scanned])
        return scores["segment_f1"] + scores["frame_accuracy"]

    best = segmenter.plan.decoding
    best_merit = merit(best)
    for key, (_, *others) in CHOICES.items():
        highest, value = max((merit(best | {key: value}), value) for value in others)
        if highest >= best_merit + _LEAST_GAIN:
            best, best_merit = best | {key: value}, highest
    return best


def _enough(truths: Sequence[Truth], stride_of: Callable[[Truth], float]) -> list[Truth]:
    """A bounded sample, so that choosing takes no longer on a large dataset. A long recording gives its beginning."""
    chosen, segments, steps = [], 0, 0.0
    for row in np.random.default_rng(0).permutation(len(truths)):
        truth = truths[row]
        last = truth.first + _MOST_STEPS / 2 * stride_of(truth)
        if last < truth.last:
            count = int((truth.bounds[:, 0] < last).sum())
            last = float(max(last, *truth.bounds[:count, 1], 0))
            truth = replace(truth, last=last, actions=truth.actions[:count], bounds=truth.bounds[:count])
        chosen.append(truth)
        segments, steps = segments + len(truth.actions), steps + (truth.last - truth.first) / stride_of(truth)
        if segments >= _ENOUGH_SEGMENTS or steps >= _MOST_STEPS:
            break
    return chosen
