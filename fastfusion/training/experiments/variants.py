"""The recipes that `ablate` compares, from texts such as "model.beta=2", "task=ctrgcn" or "recipe=stgcn epochs=80"."""

import dataclasses
import re
from collections.abc import Sequence

from fastfusion import settings
from fastfusion.errors import InputError
from fastfusion.recipes.layers import Layer, Recorded, read_layers
from fastfusion.recipes.recipe import NoEffectError, Recipe, build_recipe
from fastfusion.runs.selection import with_data_path
from fastfusion.tasks import task_class

BASELINE = "baseline"
_BEFORE_A_KEY = re.compile(r"[\s,]+(?=[\w.]+\s*=)")
_SAME_FOR_ALL = ("seed", "test", "device")
_FROM_THE_BASELINE = (*_SAME_FOR_ALL, "data", "validation", "keep", "report", "precision")
_OF_ONE_MODEL = ("task", "model", "input")


def distinct_recipes(recipe: Recipe, variants: Sequence[str], overrides: Sequence[str] = ()) -> dict[str, Recipe]:
    """The recipe and its variants by name, without repeats. `overrides` also apply to the other recipes named."""
    recipes = {BASELINE: recipe}
    for variant in variants or task_class(recipe.task).paper_ablations(recipe):
        own = _BEFORE_A_KEY.split(variant.strip())
        try:
            varied = _varied(recipe, settings.parse_overrides(own), overrides)
        except InputError as error:
            if isinstance(error, NoEffectError) and not variants:
                continue
            raise InputError(f"the variant '{variant}': {error}") from None
        if varied not in recipes.values():
            recipes[" ".join(own)] = varied
    if len(recipes) == 1:
        raise InputError("no variant differs from the recipe; give one with --vary")
    return recipes


def _varied(recipe: Recipe, change: Layer, overrides: Sequence[str]) -> Recipe:
    if fixed := next((key for key in _SAME_FOR_ALL if key in change), None):
        raise InputError(f"'{fixed}' must be the same for all, so give it with --set")
    baseline = dataclasses.asdict(recipe)
    if "recipe" in change:
        *layers, given = read_layers(str(change.pop("recipe")), overrides)
        del baseline["data"]["modalities"]  # which sensors it reads is part of a model
        layers.append(Recorded({key: baseline[key] for key in _FROM_THE_BASELINE}))
        layers.append({key: value for key, value in given.items() if key not in _OF_ONE_MODEL})
    elif task_class(task := str(change.get("task", recipe.task))) is task_class(recipe.task):
        layers = [Recorded(baseline)]
    else:
        raise InputError(f"{task} has other [input] keys than {recipe.task}, so compare with recipe={task}")
    return with_data_path(build_recipe([*layers, change], lambda name: task_class(name).tables(name)), None)
