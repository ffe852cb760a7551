"""`fastfusion recipes`."""

from typing import Annotated

import typer

from fastfusion.cli.output import say


def recipes(
    recipe: Annotated[str | None, typer.Argument(help="Print this recipe as TOML, with every key.")] = None,
) -> None:
    """List the shipped recipes, or print one."""
    from fastfusion.recipes.layers import shipped_recipes
    from fastfusion.settings import to_toml
    from fastfusion.tasks import load_recipe

    if recipe is not None:
        print(to_toml(load_recipe(recipe)), end="")
        return
    shipped = shipped_recipes()
    for name, description in shipped.items():
        say(f"{name:{max(map(len, shipped))}}  {description}")
