"""Fills the report's templates."""

from pathlib import Path
from typing import Any

import jinja2

from fastfusion import files, settings
from fastfusion.inference import metrics
from fastfusion.inference.classifier import Classifier
from fastfusion.inference.evaluation import Evaluation
from fastfusion.inference.timelines.evaluation import TimelineEvaluation
from fastfusion.recipes.recipe import Recipe
from fastfusion.report import figures, probes
from fastfusion.report.clips import clip_sections
from fastfusion.report.timelines import clock, timeline_sections
from fastfusion.runs.folder import REPORT

Scored = Evaluation | TimelineEvaluation


def write_report(folder: Path, classifier: Classifier, evaluation: Scored | None, results: dict[str, Any]) -> None:
    """`results` is the run's metrics.json, and `evaluation` that of its test split, or else of its validation split."""
    rows = {split.capitalize(): results[split] for split in ("test", "validation") if split in results}
    _write(
        folder,
        classifier.task.recipe,
        evaluation,
        results=results,
        rows=rows,
        split="test" if "test" in results else "validation",
        curves=figures.curves(results["history"]),
        **(_insides(classifier, evaluation) if isinstance(evaluation, Evaluation) else {}),
    )


def write_folds_report(folder: Path, recipe: Recipe, pooled: Scored, results: dict[str, Any]) -> None:
    """`results` is the series' metrics.json."""
    rows = {"All folds, pooled": results["test"]["pooled"], "Mean ± deviation of the folds": results["test"]}
    _write(folder, recipe, pooled, results=results, rows=rows, split="pooled test")


def _write(folder: Path, recipe: Recipe, evaluation: Scored | None, **values: Any) -> None:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    environment.filters |= {"percent": "{:.1%}".format, "share": "{:.3%}".format, "clock": clock}
    environment.globals |= {"interval": metrics.interval, "counted": files.counted}
    if evaluation:
        values |= clip_sections(evaluation) if isinstance(evaluation, Evaluation) else timeline_sections(evaluation)
    page = environment.get_template("template.html").render(
        name=folder.absolute().name, recipe=recipe, recipe_text=settings.to_toml(recipe), **values
    )
    files.write_atomically(folder / REPORT, page)


def _insides(classifier: Classifier, evaluation: Evaluation) -> dict[str, Any]:
    task = classifier.task
    accuracies = probes.accuracy_by_frame_count(classifier, evaluation)
    samples = probes.attention_samples(classifier, evaluation)
    return {
        "probed_clips": len(probes.sample_rows(evaluation)),
        "embeddings": {by: figures.embedding(points) for by, points in probes.embed(classifier, evaluation).items()},
        "attention": samples and task.format.layout and figures.attention(samples, task.format.layout),
        "frame_counts": accuracies and figures.frame_counts(accuracies, task.recipe.input.frames),
    }
