"""Scores of a set of predictions."""

import numpy as np
from scipy.special import log_softmax

_Z = 1.959964  # standard deviations that hold 95% of a normal distribution


def confusion_matrix(labels: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts, with a row for each true class and a column for each predicted one."""
    return np.bincount(labels * classes + predicted, minlength=classes * classes).reshape(classes, classes)


def interval(accuracy: float, clips: int) -> tuple[float, float]:
    """Wilson's 95% interval, which stays meaningful for a few clips and at 0% and 100%."""
    weight = _Z**2 / clips
    half = (weight * (accuracy * (1 - accuracy) + weight / 4)) ** 0.5
    low, high = ((accuracy + weight / 2 + side * half) / (1 + weight) for side in (-1, 1))
    return (low if accuracy > 0 else 0.0), (high if accuracy < 1 else 1.0)


def score(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Top-1, top-5, macro-F1 and cross-entropy. Macro-F1 covers the classes that occur as a label or a prediction."""
    confusion = confusion_matrix(labels, logits.argmax(axis=1), logits.shape[1])
    occurrences = confusion.sum(axis=0) + confusion.sum(axis=1)
    f1 = 2 * confusion.diagonal()[occurrences > 0] / occurrences[occurrences > 0]
    best_five = np.argsort(-logits, axis=1, kind="stable")[:, :5]
    return {
        "top1": float(confusion.trace() / len(labels)),
        "top5": float((best_five == labels[:, None]).any(axis=1).mean()),
        "macro_f1": float(f1.mean()),
        "loss": float(-log_softmax(logits, axis=1)[np.arange(len(labels)), labels].mean()),
        "clips": len(labels),
    }
