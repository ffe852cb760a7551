"""`train`: one run, or a series of runs over folds, seeds and streams."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastfusion import files
from fastfusion.data import STREAMS
from fastfusion.errors import InputError
from fastfusion.inference.evaluation import evaluate_runs
from fastfusion.inference.pooling import pool
from fastfusion.recipes.recipe import Recipe
from fastfusion.runs.folder import METRICS, SERIES, check_vacant, claimed, open_runs
from fastfusion.runs.selection import SPLIT_KEYS, Data, Split, load_data, subjects_of, with_data_path
from fastfusion.runtime.distributed import World, join_world
from fastfusion.tasks import load_recipe
from fastfusion.training.engine.monitor import Monitor
from fastfusion.training.experiments.statistics import mean_and_deviation
from fastfusion.training.trainer import train_run


class Level(NamedTuple):
    kind: str
    members: Mapping[str, dict[str, Any] | Recipe]  # each subfolder's changes to the recipe, or its own


def train(
    recipe: Recipe | str | Path,
    data: Data,
    out: str | Path,
    *,
    resume: bool = False,
    seeds: int = 1,
    folds: bool = False,
    streams: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Trains into the new folder `out` and returns the contents of its metrics.json.

    `data` is a path or a `Dataset`, which keeps its own splits.

    `folds` leaves out one subject at a time, `seeds` repeats with consecutive seeds, and `streams` trains and ensembles
    the four skeleton streams. Each makes a level of subfolders, in that order. Under `torchrun`, every process
    calls this.
    """
    recipe = with_data_path(recipe if isinstance(recipe, Recipe) else load_recipe(recipe), data)
    levels = []
    if folds:
        if recipe.data.test_subjects or recipe.data.validation_subjects:
            raise InputError(
                "--folds chooses the subjects itself; use 'validation' in place of the recipe's subject lists"
            )
        subjects = subjects_of(load_data(recipe, given=data), "--folds")
        levels.append(Level("folds", {_fold_name(s): {"data": {"test_subjects": [s]}} for s in subjects}))
    levels += seed_levels(recipe, seeds)
    if streams:
        if not hasattr(recipe.input, "stream"):
            raise InputError(f"--streams needs a recipe with the key 'input.stream', which {recipe.task} lacks")
        levels.append(Level("streams", {stream: _stream_changes(recipe, stream) for stream in STREAMS}))
    with join_world(recipe.device) as world:
        monitor = Monitor(quiet=quiet or not world.leads)
        return _train_levels(recipe, Path(out).expanduser(), levels, world, monitor, resume, data)


def seed_levels(recipe: Recipe, seeds: int) -> list[Level]:
    members = {f"seed-{seed}": {"seed": seed} for seed in range(recipe.seed, recipe.seed + seeds)}
    return [Level("seeds", members)] if seeds > 1 else []


def train_members(
    recipe: Recipe,
    folder: Path,
    levels: Sequence[Level],
    world: World,
    monitor: Monitor,
    resume: bool,
    given: Data = None,
) -> dict[str, dict[str, Any]]:
    """Trains each member of the first level, as a series of the further ones, and returns their metrics."""
    world.on_leader(lambda: _begin(folder, levels[0], resume))
    members = {}
    for name, changes in levels[0].members.items():
        monitor.say(f"{folder / name}:")
        own = changes if isinstance(changes, Recipe) else recipe.with_changes(changes)
        members[name] = _train_levels(own, folder / name, levels[1:], world, monitor, resume, given)
    return members


def _train_levels(
    recipe: Recipe, folder: Path, levels: Sequence[Level], world: World, monitor: Monitor, resume: bool, given: Data
) -> dict[str, Any]:
    if not levels:
        return train_run(recipe, folder, world, monitor, resume=resume, given=given)
    members = train_members(recipe, folder, levels, world, monitor, resume, given)
    splits = [split for split in SPLIT_KEYS if all(split in member for member in members.values())]
    results: dict[str, Any] = {}
    for split in splits:
        scores = {name: member[split] for name, member in members.items()}
        if levels[0].kind == "streams":
            results[split] = _ensembles(given or recipe.data.path, folder, split, scores, world)
        else:
            results[split] = mean_and_deviation(list(scores.values()))
    results |= {
        "series": levels[0].kind,
        "synthetic": any(member["synthetic"] for member in members.values()),
        "members": {name: {split: member[split] for split in splits} for name, member in members.items()},
    }
    pooled = None
    if levels[0].kind == "folds" and "test" in results:
        data = given or recipe.data.path
        pooled = pool(evaluate_runs(open_runs([folder / name]), data, "test", world, "float32") for name in members)
        results["test"]["pooled"] = pooled.scores()
    world.on_leader(lambda: files.write_json(folder / METRICS, results))
    if pooled and recipe.report:
        from fastfusion.report import write_folds_report  # matplotlib and scikit-learn take seconds to import

        world.on_leader(lambda: write_folds_report(folder, recipe, pooled, results))
    return results


def _ensembles(data: Data, folder: Path, split: Split, single: dict[str, Any], world: World) -> dict[str, Any]:
    """The four streams' scores, and under "streams" those of each alone and of the pair that papers also report."""
    pair, whole = (
        evaluate_runs(open_runs(folders), data, split, world, "float32").scores()
        for folders in ([folder / "joint", folder / "bone"], [folder])
    )
    return whole | {"streams": single | {"joint and bone": pair}}


def _begin(folder: Path, level: Level, resume: bool) -> None:
    series = {"kind": level.kind, "members": list(level.members)}
    started = (folder / SERIES).exists()
    # A series that stopped on its first member's input holds nothing to lose.
    if not (started and [entry.name for entry in folder.glob("[!.]*")] == [SERIES]):
        check_vacant(folder, SERIES, resume=resume)
        if started and files.read_json(folder / SERIES) != series:
            raise InputError(f"{folder}: holds a series of other runs; resume with the options that began it")
    with claimed(folder):
        files.write_json(folder / SERIES, series)


def _stream_changes(recipe: Recipe, stream: str) -> dict[str, Any]:
    """When fine-tuning, each stream starts from the same stream of the earlier series."""
    return {"input": {"stream": stream}, "init_from": recipe.init_from and str(Path(recipe.init_from, stream))}


def _fold_name(subject: str) -> str:
    """A subject is the user's text, and must not act as a path."""
    return "subject-" + "".join(c if c.isalnum() or c in "-_ " else f"%{ord(c):02X}" for c in subject)
