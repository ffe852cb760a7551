"""Finds modalities whose mere presence tells the class, as when only some actions were filmed."""

import numpy as np
from scipy.stats import chi2_contingency

SIGNIFICANCE = 0.01


def reveals_class(present: np.ndarray, labels: np.ndarray) -> bool:
    """Whether clips of some classes have a modality more often than chance explains (a G-test of independence)."""
    _, classes = np.unique(labels, return_inverse=True)
    counts = np.stack([np.bincount(classes, weights=chosen) for chosen in (present, ~present)])
    if not counts.sum(1).all():
        return False
    return bool(chi2_contingency(counts, correction=False, lambda_="log-likelihood").pvalue < SIGNIFICANCE)
