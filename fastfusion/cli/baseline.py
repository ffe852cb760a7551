"""`fastfusion baseline`"""

from fastfusion.cli.options import DataOption, JsonOption, RecipeArgument, SeedsOption, SetOption
from fastfusion.cli.output import say, say_json, score_lines


def baseline(
    recipe: RecipeArgument,
    data: DataOption = None,
    overrides: SetOption = None,
    seeds: SeedsOption = 3,
    as_json: JsonOption = False,
) -> None:
    """Train and score MiniRocket and MultiRocket on the clips that `train` would use with this recipe."""
    from fastfusion.bench.accuracy.rockets import score_baselines
    from fastfusion.runs.selection import with_data_path
    from fastfusion.training import load_recipe

    results = score_baselines(with_data_path(load_recipe(recipe, overrides or []), data), seeds)
    if as_json:
        say_json(results)
        return
    how = results["preparation"]
    centred = ", with skeletons centred in each frame" if how["follow"] else ""
    say(results["split"])
    say(f"They read {' and '.join(results['modalities'])}, resampled to {how['length']} steps{centred}.")
    for name, scores in results["baselines"].items():
        for line in score_lines(name, scores):
            say(f"{line}, trained in {scores['seconds']:.1f} s")
