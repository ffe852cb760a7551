"""`fastfusion train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fastfusion.cli.options import DataOption, RecipeArgument, ResumeOption, SeedsOption, SetOption
from fastfusion.cli.output import say, score_lines
from fastfusion.cli.stopping import stopping_cleanly

_SERIES = {
    "streams": "ensemble of {} streams",
    "seeds": "mean ± deviation of {} seeds",
    "folds": "mean ± deviation of {} folds",
}


def train(
    recipe: RecipeArgument,
    out: Annotated[Path, typer.Option(help="The run folder to create.")],
    data: DataOption = None,
    overrides: SetOption = None,
    resume: ResumeOption = False,
    streams: Annotated[bool, typer.Option("--streams", help="Train and ensemble the four skeleton streams.")] = False,
    seeds: SeedsOption = 1,
    folds: Annotated[bool, typer.Option("--folds", help="Test on each subject in turn.")] = False,
    timeline: Annotated[
        bool, typer.Option("--timeline", help="Learn from whole recordings, their idle stretches included.")
    ] = False,
) -> None:
    """Train a model, then evaluate it and write a report."""
    from fastfusion import training

    loaded = training.load_recipe(recipe, [*(overrides or []), *["timeline.enabled=true"] * timeline])
    with stopping_cleanly(recipe, loaded.batch_size):
        results = training.train(loaded, data, out, resume=resume, seeds=seeds, folds=folds, streams=streams)
    _show(results)
    if loaded.test and "test" not in results:
        say("Nothing was tested, as no clip could be held out. Add subjects or recordings, or a 'split' column.")
    report = out / "report.html"
    say(f"Saved in {out}." + (f" The report is {report}." if report.exists() else ""))


def _show(results: dict[str, Any]) -> None:
    for split in ("validation", "test"):
        if split not in results:
            continue
        members = results.get("members", {})
        for name, member in members.items() if results.get("series") != "streams" else ():
            say(next(score_lines(f"  {name}", member[split])))
        title = split.capitalize() + (" (synthetic data)" if results["synthetic"] else "")
        if members:
            title += ", " + _SERIES[results["series"]].format(len(members))
        for line in score_lines(title, results[split]):
            say(line)
        if pooled := results[split].get("pooled"):
            for line in score_lines("All folds, pooled", pooled):
                say(line)
