"""What the report says of scored clips. It needs no model, so it serves the pooled clips of folds too."""

from typing import Any

import numpy as np
from scipy.special import log_softmax

from fastfusion.data.core.catalogue import natural_order
from fastfusion.inference import metrics
from fastfusion.inference.evaluation import Evaluation
from fastfusion.report import figures
from fastfusion.report.calibration import Calibration

WORST_MISTAKES = 20


def clip_sections(evaluation: Evaluation) -> dict[str, Any]:
    labels, classes = evaluation.selection.labels, evaluation.classes
    counts = metrics.confusion_matrix(labels, evaluation.logits.argmax(axis=1), len(classes))
    calibration = Calibration.of(evaluation.logits, labels)
    return {
        "subjects": _subject_rows(evaluation),
        "confusion": figures.confusion(counts, classes),
        "classes": _class_rows(counts, classes),
        "calibration": calibration,
        "reliability": figures.reliability(calibration),
        "mistakes": _worst_mistakes(evaluation),
    }


def _subject_rows(evaluation: Evaluation) -> list[dict[str, Any]]:
    """The worst first."""
    selection = evaluation.selection
    if selection.dataset.subjects is None:
        return []
    subjects, predicted, rows = selection.dataset.subjects[selection.clips], evaluation.logits.argmax(axis=1), []
    for name in sorted(set(subjects.tolist()), key=natural_order):
        labels, guesses = selection.labels[subjects == name], predicted[subjects == name]
        missed = np.bincount(labels[labels != guesses])
        worst = evaluation.classes[missed.argmax()] if missed.size else ""
        rows.append({"name": name, "clips": len(labels), "accuracy": (labels == guesses).mean(), "remark": worst})
    return sorted(rows, key=lambda row: row["accuracy"])


def _class_rows(counts: np.ndarray, classes: tuple[str, ...]) -> list[dict[str, Any]]:
    errors = counts - np.diag(counts.diagonal())
    rows = [
        {
            "name": name,
            "clips": counts[index].sum(),
            "accuracy": counts[index, index] / counts[index].sum(),
            "remark": classes[errors[index].argmax()] if errors[index].any() else "",
        }
        for index, name in enumerate(classes)
        if counts[index].any()
    ]
    return sorted(rows, key=lambda row: row["accuracy"])


def _worst_mistakes(evaluation: Evaluation) -> list[dict[str, Any]]:
    selection, log_probabilities = evaluation.selection, log_softmax(evaluation.logits, axis=1)
    predicted = log_probabilities.argmax(axis=1)
    wrong = np.flatnonzero(predicted != selection.labels)
    worst = wrong[log_probabilities[wrong, selection.labels[wrong]].argsort()[:WORST_MISTAKES]]
    return [
        {
            "clip": selection.dataset.names[selection.clips[row]],
            "truth": evaluation.classes[selection.labels[row]],
            "truth_probability": np.exp(log_probabilities[row, selection.labels[row]]),
            "label": evaluation.classes[predicted[row]],
            "confidence": np.exp(log_probabilities[row].max()),
        }
        for row in worst
    ]
