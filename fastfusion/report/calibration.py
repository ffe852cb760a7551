"""Whether a model is as often right as it is sure."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

MAX_GROUPS = 10
SMALLEST_GROUP = 10  # clips


class Calibration(NamedTuple):
    """For groups of clips of equal size, from the least sure to the surest: their size, confidence and accuracy."""

    clips: np.ndarray
    confidence: np.ndarray
    accuracy: np.ndarray

    @staticmethod
    def of(logits: np.ndarray, labels: np.ndarray) -> "Calibration":
        confidence, right = softmax(logits.astype(np.float64), axis=1).max(axis=1), logits.argmax(axis=1) == labels
        count = int(np.clip(len(labels) // SMALLEST_GROUP, 1, MAX_GROUPS))
        # Equally sure clips stay together, or their order in the data would decide the groups.
        starts = np.sort(confidence)[len(labels) * np.arange(count) // count]
        groups = np.unique(np.searchsorted(starts, confidence, "right"), return_inverse=True)[1]
        clips = np.bincount(groups)
        return Calibration(clips, np.bincount(groups, confidence) / clips, np.bincount(groups, right) / clips)

    @property
    def mean_confidence(self) -> float:
        return float(np.average(self.confidence, weights=self.clips))

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return float(np.average(np.abs(self.confidence - self.accuracy), weights=self.clips))
