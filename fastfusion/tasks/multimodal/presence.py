"""Modalities whose mere presence tells the class, as when only some actions were filmed."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

SIGNIFICANCE = 0.01
LEAST_INFORMATION = 0.1  # nats: as much as ruling out a tenth of the classes, for every clip


def reveals_class(present: np.ndarray, labels: np.ndarray) -> bool:
    """Whether a modality's presence tells more about the class than chance explains, and enough to matter.

    A few clips of one class that lack a sensor pass the G-test of independence too, but move no score.
    """
    _, classes = np.unique(labels, return_inverse=True)
    counts = np.stack([np.bincount(classes, weights=chosen) for chosen in (present, ~present)])
    if not counts.sum(1).all():
        return False
    from scipy.stats import chi2_contingency  # slow to import, and most runs never get here

    test = chi2_contingency(counts, correction=False, lambda_="log-likelihood")
    mutual_information = (test.statistic - test.dof) / (2 * len(labels))  # less what chance alone gives
    return bool(test.pvalue < SIGNIFICANCE and mutual_information >= LEAST_INFORMATION)


def withhold(mask: Tensor, revealing: Sequence[bool]) -> Tensor:
    """`mask` [B,N] without the `revealing` modalities, except in clips that have no other."""
    columns = list(zip(mask.unbind(1), revealing, strict=True))
    no_other = ~functools.reduce(torch.logical_or, [column for column, reveals in columns if not reveals])
    return torch.stack([column & no_other if reveals else column for column, reveals in columns], 1)
