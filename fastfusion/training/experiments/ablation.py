"""`ablate`: a recipe beside variants of it, each with its cost and its difference in accuracy."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastfusion import files, settings
from fastfusion.errors import InputError
from fastfusion.inference.cost import model_cost
from fastfusion.recipes.recipe import NoEffectError, Recipe
from fastfusion.runs.folder import METRICS
from fastfusion.runs.selection import SPLIT_KEYS, Split, with_data_path
from fastfusion.runtime.distributed import World, join_world
from fastfusion.tasks import load_recipe, task_class
from fastfusion.training.engine.monitor import Monitor
from fastfusion.training.experiments.series import Level, seed_levels, train_members
from fastfusion.training.experiments.statistics import difference
from fastfusion.training.trainer import build_learner, prepare

BASELINE = "baseline"
_BEFORE_A_KEY = re.compile(r"[\s,]+(?=[\w.]+\s*=)")


class _Plan(NamedTuple):
    split: Split
    clips: list[str]
    cost: dict[str, int]


def ablate(
    recipe: Recipe | str | Path,
    data: str | Path | None,
    out: str | Path,
    variants: Sequence[str] = (),
    *,
    seeds: int = 3,
    resume: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Trains the recipe and each variant into subfolders of `out`, and returns the contents of its metrics.json.

    A variant is one or more settings, such as "model.beta=2" or "model.fusion=none model.mcanet=false". By default
    they are the ablations of the model's paper. One that repeats the recipe or an earlier variant is left out.
    """
    recipe = with_data_path(recipe if isinstance(recipe, Recipe) else load_recipe(recipe), data)
    folder = Path(out).expanduser()
    changes = _distinct_changes(recipe, variants)
    subfolders = {_subfolder(number, name): change for number, (name, change) in enumerate(changes.items())}
    levels = [Level("variants", subfolders), *seed_levels(recipe, seeds)]
    with join_world(recipe.device) as world:
        plans = {name: _plan(name, recipe.with_changes(change), world) for name, change in changes.items()}
        split, clips, _ = plans[BASELINE]
        if other := next((name for name, plan in plans.items() if (plan.split, plan.clips) != (split, clips)), None):
            raise InputError(f"the variant '{other}' cannot be compared: it is scored on other clips than the recipe")
        if not clips or (split == "test" and not recipe.test):
            raise InputError("there are no clips to compare the variants on; add --set validation=0.25")

        members = train_members(recipe, folder, levels, world, Monitor(quiet=quiet or not world.leads), resume)
        accuracies = [[own[split]["top1"] for own in m.get("members", {"": m}).values()] for m in members.values()]
        rows = []
        for name, (subfolder, member), own in zip(changes, members.items(), accuracies, strict=True):
            rows.append({"variant": name, "folder": subfolder, **plans[name].cost, **member[split]})
            if name != BASELINE:
                rows[-1]["difference"] = difference(own, accuracies[0], len(clips))
        synthetic = any(member["synthetic"] for member in members.values())
        results = {"series": "variants", "split": split, "seeds": seeds, "synthetic": synthetic, "table": rows}
        world.on_leader(lambda: files.write_json(folder / METRICS, results))
    return results


def _distinct_changes(recipe: Recipe, variants: Sequence[str]) -> dict[str, dict[str, Any]]:
    changes: dict[str, dict[str, Any]] = {BASELINE: {}}
    recipes = [recipe]
    for variant in variants or task_class(recipe.task).paper_ablations(recipe):
        overrides = _BEFORE_A_KEY.split(variant.strip())
        try:
            change = settings.parse_overrides(overrides)
            if fixed := next((key for key in ("seed", "test", "task", "device") if key in change), None):
                raise InputError(f"'{fixed}' must be the same for all, so give it with --set")
            varied = with_data_path(recipe.with_changes(change), None)
            if varied.data.path is not None:  # absolute, like that of --data
                change = settings.merge(change, {"data": {"path": varied.data.path}})
        except InputError as error:
            if isinstance(error, NoEffectError) and not variants:
                continue
            raise InputError(f"the variant '{variant}': {error}") from None
        if varied not in recipes:
            recipes.append(varied)
            changes[" ".join(overrides)] = change
    if len(changes) == 1:
        raise InputError("no variant differs from the recipe; give one with --vary")
    return changes


def _plan(name: str, recipe: Recipe, world: World) -> _Plan:
    """Sets the run up as training will, so that a variant that cannot start is refused before any has been trained."""
    try:
        task, dataset, lender = prepare(recipe, world)
        build_learner(task, dataset, lender, World(torch.device("cpu")), Monitor(quiet=True))
        cost = model_cost(task)
    except InputError as error:
        raise error if name == BASELINE else InputError(f"the variant '{name}': {error}") from None
    split: Split = "validation" if dataset.splits["val"].size else "test"  # a table invites a choice
    clips = [dataset.names[index] for index in dataset.splits[SPLIT_KEYS[split]]]
    return _Plan(split, clips, cost)


def _subfolder(number: int, variant: str) -> str:
    return f"{number}-{re.sub(r'[^A-Za-z0-9_.=-]+', '_', variant)[:60]}".rstrip(".")
