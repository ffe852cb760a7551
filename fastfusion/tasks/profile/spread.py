"""The one rule that decides, from training clips alone, how far a measure of a clip may stray."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

LEAST_LIMIT = 3.5
MARGIN = 1.4
QUANTILE = 0.99
FOLDS = 5


@dataclass(frozen=True, eq=False)
class Spread:
    """A measure's mean and inverse covariance over the training clips, and the distance beyond which it is unusual.

    Of a `signed` measure, it only matters whether a clip lies nearer to the negated mean than to the mean.
    """

    mean: np.ndarray
    precision: np.ndarray
    signed: bool
    limit: float = LEAST_LIMIT

    @staticmethod
    def fit(rows: np.ndarray, groups: np.ndarray, tolerance: float, signed: bool) -> "Spread":
        """`rows` [N,D] has NaN for what a clip does not show. `groups` [N] numbers the clips' subjects.

        The limit comes from each subject's distance to the others, since new clips will be of new people.
        `tolerance` is a deviation that is added to the data's own, which a few clips would understate.
        """
        folds = groups % FOLDS
        held_out = [folds == fold for fold in np.unique(folds)]
        distances = [
            _around(rows[~held], tolerance, signed).distance(rows[held]) for held in held_out if not held.all()
        ]
        usual = float(np.quantile(np.concatenate(distances), QUANTILE)) if distances else 0.0
        return replace(_around(rows, tolerance, signed), limit=max(MARGIN * usual, LEAST_LIMIT))

    def offsets(self, rows: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(rows), 0, rows - self.mean)

    def distance(self, rows: np.ndarray) -> np.ndarray:
        """Mahalanobis's, for [...,D]."""
        offsets = self.offsets(rows)
        if self.signed:  # along Fisher's discriminant between the clips and their negatives
            axis = self.precision @ self.mean
            halfway = np.sqrt(self.mean @ axis) + 1e-9
            distance = -offsets @ axis / halfway
            return np.where(distance > halfway, distance, 0)
        return np.sqrt((offsets @ self.precision * offsets).sum(-1))

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"mean": self.mean.tolist(), "precision": self.precision.tolist()}

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> "Spread":
        return Spread(np.array(fields["mean"]), np.array(fields["precision"]), fields["signed"], fields["limit"])


def _around(rows: np.ndarray, tolerance: float, signed: bool) -> Spread:
    mean = np.nansum(rows, 0) / np.maximum(np.isfinite(rows).sum(0), 1)
    offsets = np.nan_to_num(rows - mean)
    covariance = offsets.T @ offsets / len(rows) + tolerance**2 * np.eye(len(mean))
    return Spread(mean, np.linalg.inv(covariance), signed)
