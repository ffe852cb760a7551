"""`ablate`: a recipe beside variants of it, each with its cost and its difference in accuracy."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastfusion import files
from fastfusion.errors import InputError
from fastfusion.inference.cost import model_cost
from fastfusion.recipes.recipe import Recipe
from fastfusion.runs.folder import METRICS
from fastfusion.runs.selection import SPLIT_KEYS, Data, Split, with_data_path
from fastfusion.runtime.distributed import World, join_world
from fastfusion.tasks import load_recipe
from fastfusion.training.engine.monitor import Monitor
from fastfusion.training.experiments.series import Level, seed_levels, train_members
from fastfusion.training.experiments.statistics import difference
from fastfusion.training.experiments.variants import BASELINE, distinct_recipes
from fastfusion.training.trainer import build_learner, prepare


class _Plan(NamedTuple):
    split: Split
    clips: list[str]
    cost: dict[str, int]


def ablate(
    recipe: Recipe | str | Path,
    data: Data,
    out: str | Path,
    variants: Sequence[str] = (),
    *,
    overrides: Sequence[str] = (),
    seeds: int = 3,
    resume: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Trains the recipe and each variant into subfolders of `out`, and returns the contents of its metrics.json.

    A variant is one or more settings, such as "model.beta=2" or "model.fusion=none model.mcanet=false". By default
    they are the ablations of the model's paper. One that repeats the recipe or an earlier variant is left out.

    "task=ctrgcn" trains another skeleton model in the same way. "recipe=ctrgcn" trains another recipe on the same
    clips, with those of the settings `overrides` that lie outside [model] and [input].
    """
    recipe = with_data_path(recipe if isinstance(recipe, Recipe) else load_recipe(recipe), data)
    folder = Path(out).expanduser()
    recipes = distinct_recipes(recipe, variants, overrides)
    subfolders = {_subfolder(number, name): varied for number, (name, varied) in enumerate(recipes.items())}
    levels = [Level("variants", subfolders), *seed_levels(recipe, seeds)]
    with join_world(recipe.device) as world:
        plans = {name: _plan(name, varied, world, data) for name, varied in recipes.items()}
        split, clips, _ = plans[BASELINE]
        if other := next((name for name, plan in plans.items() if (plan.split, plan.clips) != (split, clips)), None):
            raise InputError(f"the variant '{other}' cannot be compared: it is scored on other clips than the recipe")
        if not clips or (split == "test" and not recipe.test):
            raise InputError("there are no clips to compare the variants on; add --set validation=0.25")

        members = train_members(recipe, folder, levels, world, Monitor(quiet=quiet or not world.leads), resume, data)
        accuracies = [[own[split]["top1"] for own in m.get("members", {"": m}).values()] for m in members.values()]
        rows = []
        for name, (subfolder, member), own in zip(recipes, members.items(), accuracies, strict=True):
            rows.append({"variant": name, "folder": subfolder, **plans[name].cost, **member[split]})
            if name != BASELINE:
                rows[-1]["difference"] = difference(own, accuracies[0], len(clips))
        synthetic = any(member["synthetic"] for member in members.values())
        results = {"series": "variants", "split": split, "seeds": seeds, "synthetic": synthetic, "table": rows}
        world.on_leader(lambda: files.write_json(folder / METRICS, results))
    return results


def _plan(name: str, recipe: Recipe, world: World, data: Data) -> _Plan:
    """Sets the run up as training will, so that a variant that cannot start is refused before any has been trained."""
    try:
        task, dataset, lender = prepare(recipe, world, data)
        build_learner(task, dataset, lender, World(torch.device("cpu")), Monitor(quiet=True))
        cost = model_cost(task)
    except InputError as error:
        raise error if name == BASELINE else InputError(f"the variant '{name}': {error}") from None
    split: Split = "validation" if dataset.splits["val"].size else "test"  # a table invites a choice
    clips = [dataset.names[index] for index in dataset.splits[SPLIT_KEYS[split]]]
    return _Plan(split, clips, cost)


def _subfolder(number: int, variant: str) -> str:
    return f"{number}-{re.sub(r'[^A-Za-z0-9_.=-]+', '_', variant)[:60]}".rstrip(".")
