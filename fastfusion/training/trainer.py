"""One run, from a recipe to a finished folder."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastfusion import files, settings
from fastfusion.data import Dataset
from fastfusion.errors import InputError
from fastfusion.files import counted
from fastfusion.inference.classifier import Ensemble
from fastfusion.inference.evaluation import Evaluation, evaluate_selections
from fastfusion.inference.timelines.evaluation import TimelineEvaluation
from fastfusion.recipes.recipe import Recipe
from fastfusion.runs.folder import CHECKPOINT, METRICS, MODEL, RECIPE, SPLIT, Run, check_vacant, claimed, save_model
from fastfusion.runs.selection import (
    SPLIT_KEYS,
    Data,
    Selection,
    Split,
    records_of,
    split_data,
    with_data_path,
)
from fastfusion.runs.split_record import SplitRecord, write_split
from fastfusion.runtime import hardware
from fastfusion.runtime.distributed import World
from fastfusion.tasks import load_recipe, task_class
from fastfusion.tasks.base import Task
from fastfusion.training.engine.checkpoint import Checkpoints, saved_precision
from fastfusion.training.engine.learner import Learner
from fastfusion.training.engine.loop import Loop
from fastfusion.training.engine.monitor import Monitor
from fastfusion.training.engine.rehearsal import check_kernels
from fastfusion.training.finetuning import check_same_sensors, start_from
from fastfusion.training.timelines.course import Course

# These may differ when a run resumes. The data may move, too: its fingerprint is compared instead.
_FREE_KEYS = ("description", "device", "cuda_graph", "checkpoint_seconds", "report", "data.path", "data.cache")


def train_run(
    recipe: Recipe, folder: Path, world: World, monitor: Monitor, *, resume: bool, given: Data = None
) -> dict[str, Any]:
    """Trains, evaluates and reports into `folder`, and returns the contents of its metrics.json."""
    recipe = world.on_leader(lambda: _look_into(folder, recipe, resume))
    begun = world.on_leader(lambda: SplitRecord.read(folder / SPLIT) if (folder / SPLIT).exists() else None)

    # Everything that the user's input can break comes before the folder is made, so that they can simply try again.
    dataset, lender = _prepare_data(recipe, world, begun, given)
    if finished := world.on_leader(lambda: _earlier_result(folder, recipe, dataset)):
        monitor.say(f"{folder} is already finished.")
        return finished
    precision = world.on_leader(lambda: saved_precision(folder / CHECKPOINT))
    course = Course(recipe, dataset, lender) if recipe.timeline.enabled else None
    task, lessons = (course.task, course.windows) if course else (_task(recipe, dataset, lender), dataset)
    learner = build_learner(task, lessons, lender, world, monitor, precision)
    notes = _notes(learner, dataset) + (course.notes() if course else [])
    for note in notes:
        monitor.say_once(note)
    notes += check_kernels(learner, lessons, monitor)

    with ExitStack() as stack:
        world.on_leader(lambda: stack.enter_context(claimed(folder)))
        world.on_leader(lambda: _begin(folder, recipe, dataset, records_of(lender), resume))
        checkpoints = Checkpoints(folder / CHECKPOINT, recipe.checkpoint_seconds)
        loop = Loop(learner, lessons, checkpoints, checkpoints.restore(learner), monitor)
        monitor.say(_plan(loop))
        loop.run()
        results = _finish(folder, loop, notes, course)
        world.on_leader(checkpoints.path.unlink)
    return results


def prepare(recipe: Recipe, world: World, given: Data = None) -> tuple[Task, Dataset, Run | None]:
    """The task, the data as the run will split it, and the run that lends its first weights."""
    if recipe.timeline.enabled:
        raise InputError("ablate compares runs on clips; compare timelines with `train --timeline --seeds 3`")
    dataset, lender = _prepare_data(recipe, world, None, given)
    return _task(recipe, dataset, lender), dataset, lender


def _task(recipe: Recipe, dataset: Dataset, lender: Run | None) -> Task:
    if len(dataset.classes) < 2:
        raise InputError(f"{dataset.origin}: has one class, '{dataset.classes[0]}'; training needs at least two")
    return task_class(recipe.task).for_dataset(recipe, dataset, dataset.splits["train"], lender)


def _prepare_data(recipe: Recipe, world: World, begun: SplitRecord | None, given: Data) -> tuple[Dataset, Run | None]:
    if recipe.batch_size % world.size:
        raise InputError(f"batch_size {recipe.batch_size} cannot be shared equally among {world.size} processes")
    family = task_class(recipe.task)
    lender = Run.open(source) if (source := family.lender_folder(recipe)) is not None else None
    lent = lender.task.format.layout if lender else None  # new clips would give another tree than the weights know
    dataset = split_data(recipe, records_of(lender), begun, lent if lent and lent.is_found else None, given)
    if lender and not begun:  # a run that an earlier release began may go on
        check_same_sensors(lender, dataset.format)
    return dataset, lender


def _look_into(folder: Path, recipe: Recipe, resume: bool) -> Recipe:
    """The recipe to run: if the folder holds a run, one that agrees with it."""
    check_vacant(folder, SPLIT, resume=resume)
    if (folder / SPLIT).exists():
        SplitRecord.read(folder / SPLIT)  # refuses someone else's file of that name
    if not (folder / RECIPE).exists():
        return recipe
    saved = load_recipe(folder / RECIPE)
    recipe = with_data_path(recipe, recipe.data.path or saved.data.path)
    if difference := settings.first_difference(saved, recipe, ignore=_FREE_KEYS):
        advice = f"resume with the same settings or with {folder / RECIPE} as the recipe, or choose another --out"
        raise InputError(f"{folder}: was started with {difference}; {advice}")
    return recipe


def _earlier_result(folder: Path, recipe: Recipe, dataset: Dataset) -> dict[str, Any] | None:
    """The metrics, if the run is finished. Refuses a folder whose weights come from other data."""
    unfinished, trained = (folder / CHECKPOINT).exists(), (folder / MODEL).exists()
    if (unfinished or trained) and not SplitRecord.read(folder / SPLIT).describes(dataset):
        raise InputError(f"{dataset.origin}: its clips or their split changed since {folder} was started")
    return files.read_json(folder / METRICS) if trained and not unfinished else None


def build_learner(
    task: Task,
    dataset: Dataset,
    lender: Run | None,
    world: World,
    monitor: Monitor,
    precision: hardware.Precision | None = None,
) -> Learner:
    recipe = task.recipe
    torch.default_generator.manual_seed(recipe.seed)  # models are built on the CPU, and each step seeds the GPU
    # Also when resuming, because a feed may compute features from the frozen part of these weights.
    model = task.build_model(pretrained=recipe.init_from is None, lender=lender)
    if lender and recipe.init_from is not None:
        monitor.say_once(start_from(lender, task, model))
    model.to(world.device)
    feed = task.feed(dataset, model, world.device, training=True)
    return Learner(task, model, feed, world, hardware.choose_dtype(precision or recipe.precision, world.device))


def _notes(learner: Learner, dataset: Dataset) -> list[str]:
    recipe = learner.task.recipe
    train, validation, test = (dataset.splits[name] for name in ("train", "val", "test"))
    validating = f", {len(validation):,} to validate" if validation.size else ""
    notes = [
        f"{len(dataset.classes)} classes: "
        f"{counted(len(train), 'clip')} to train{validating} and {len(test):,} to test.",
        dataset.split_rule,
        *dataset.notes,
        *learner.task.notes(dataset, np.concatenate([train, validation, test])),
    ]
    if (duplicated := Selection.of_split(dataset, "test").duplicated).any():
        originals = "training or validation" if validation.size else "training"
        exact = dataset.among(test[duplicated], dataset.hashes[np.concatenate([train, validation])]).all()
        relation = "are exact copies of" if exact else "share frames with"
        notes.append(f"{duplicated.sum():,} of the {len(test):,} test clips {relation} {originals} clips.")
    if untrained := [dataset.classes[c] for c in np.setdiff1d(dataset.labels, dataset.labels[train])]:
        notes.append(f"These classes have no training clip: {', '.join(untrained)}.")
    if late := [str(epoch) for epoch in recipe.optimizer.milestones if epoch >= recipe.epochs]:
        notes.append(f"The run ends before the rate falls at the optimizer.milestones {', '.join(late)}.")
    return list(dict.fromkeys(notes))


def _begin(folder: Path, recipe: Recipe, dataset: Dataset, earlier: list[SplitRecord], resume: bool) -> None:
    check_vacant(folder, SPLIT, resume=resume)  # again, now that the folder is ours
    # A checkpoint's record stays, since one of format 1 is all that says that the split follows older rules.
    if not (folder / CHECKPOINT).exists():
        write_split(folder / SPLIT, dataset, earlier)  # first, because it marks the folder as a run's
    files.write_atomically(folder / RECIPE, settings.to_toml(recipe))


def _plan(loop: Loop) -> str:
    learner, world = loop.learner, loop.world
    parameters = sum(parameter.numel() for parameter in learner.model.parameters())
    machine = hardware.describe(world.device, learner.dtype)
    plan = f"Training {parameters:,} parameters for {counted(loop.steps, 'step')} on {machine}"
    if world.distributed:
        plan += f", in {world.size} processes"
    if learner.graphed.enabled:
        plan += ", from a CUDA graph"
    return plan + (f", resuming after step {loop.standing.step:,}." if loop.standing.step else ".")


def _finish(folder: Path, loop: Loop, notes: list[str], course: Course | None) -> dict[str, Any]:
    learner, standing, world, recipe = loop.learner, loop.standing, loop.world, loop.recipe
    if standing.best_weights:
        learner.result.load_state_dict(standing.best_weights)
    world.copy_from_leader(learner.result)
    finished = Run(folder, learner.task, learner.result.state_dict())
    timeline = {"timeline": course.choose_decoding(finished, world)} if course else {}
    world.on_leader(lambda: save_model(folder, learner.task, learner.result))

    dataset = course.dataset if course else loop.dataset
    ensemble = Ensemble([finished], world.device, torch.float32)
    splits: tuple[Split, ...] = ("validation", "test") if recipe.test else ("validation",)
    evaluations: dict[Split, Evaluation | TimelineEvaluation] = {
        split: course.evaluate(finished, split, world)
        if course
        else evaluate_selections(ensemble, [Selection.of_split(dataset, split)], world)
        for split in splits
        if dataset.splits[SPLIT_KEYS[split]].size
    }
    results: dict[str, Any] = {
        **{split: evaluation.scores() for split, evaluation in evaluations.items()},
        **timeline,
        "train": {
            "clips": len(dataset.splits["train"]),
            "steps": standing.step,
            "seconds": standing.seconds,
            "clips_per_second": standing.step * recipe.batch_size / standing.seconds,
            "kept_epoch": standing.best_epoch or recipe.epochs,
            "hardware": hardware.describe(world.device, learner.dtype),
            "processes": world.size,
        },
        "synthetic": loop.dataset.kind == "synthetic",
        "notes": notes,
        "history": standing.history,
    }
    world.on_leader(lambda: files.write_json(folder / METRICS, results))
    if recipe.report:
        from fastfusion.report import write_report  # matplotlib and scikit-learn take seconds to import

        shown = evaluations.get("test") or evaluations.get("validation")
        world.on_leader(lambda: write_report(folder, ensemble.members[0], shown, results))
    return results
