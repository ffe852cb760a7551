"""Fills the report's template."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from scipy.special import log_softmax

from fastfusion import files, settings
from fastfusion.inference import metrics
from fastfusion.inference.classifier import Classifier
from fastfusion.inference.evaluation import Evaluation
from fastfusion.report import figures, probes
from fastfusion.runs.folder import REPORT

WORST_MISTAKES = 20


def write_report(folder: Path, classifier: Classifier, evaluation: Evaluation | None, results: dict[str, Any]) -> None:
    """`results` is the run's metrics.json, and `evaluation` that of its test split, or else of its validation split."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    environment.filters["percent"] = "{:.1%}".format
    page = environment.get_template("template.html").render(
        name=folder.absolute().name,
        recipe=classifier.task.recipe,
        recipe_text=settings.to_toml(classifier.task.recipe),
        results=results,
        split="test" if "test" in results else "validation",
        curves=figures.curves(results["history"]),
        **(_analysis(classifier, evaluation) if evaluation else {}),
    )
    files.write_atomically(folder / REPORT, page)


def _analysis(classifier: Classifier, evaluation: Evaluation) -> dict[str, Any]:
    task, classes = classifier.task, evaluation.classes
    counts = metrics.confusion_matrix(evaluation.selection.labels, evaluation.logits.argmax(axis=1), len(classes))
    accuracies = probes.accuracy_by_frame_count(classifier, evaluation)
    samples = probes.attention_samples(classifier, evaluation)
    return {
        "confusion": figures.confusion(counts, classes),
        "classes": _class_rows(counts, classes),
        "mistakes": _worst_mistakes(evaluation),
        "probed_clips": len(probes.sample_rows(evaluation)),
        "embeddings": {by: figures.embedding(points) for by, points in probes.embed(classifier, evaluation).items()},
        "attention": samples and task.format.layout and figures.attention(samples, task.format.layout),
        "frame_counts": accuracies and figures.frame_counts(accuracies, task.recipe.input.frames),
    }


def _class_rows(counts: np.ndarray, classes: tuple[str, ...]) -> list[dict[str, Any]]:
    errors = counts - np.diag(counts.diagonal())
    rows = [
        {
            "name": name,
            "clips": counts[index].sum(),
            "accuracy": counts[index, index] / counts[index].sum(),
            "taken_for": classes[errors[index].argmax()] if errors[index].any() else "",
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
