"""`fastfusion train`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fastfusion.cli.output import say, score_lines
from fastfusion.errors import InputError
from fastfusion.training.signals import Interrupted

_SERIES = {
    "streams": "ensemble of {} streams",
    "seeds": "mean ± deviation of {} seeds",
    "folds": "mean ± deviation of {} folds",
}


def train(
    recipe: Annotated[str, typer.Argument(help="A shipped recipe (see `fastfusion recipes`) or a TOML file.")],
    out: Annotated[Path, typer.Option(help="The run folder to create.")],
    data: Annotated[Path | None, typer.Option(help="A dataset, a folder of class folders, or a manifest.")] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a recipe key. Repeatable.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out, or start it.")] = False,
    streams: Annotated[bool, typer.Option("--streams", help="Train and ensemble the four skeleton streams.")] = False,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Repeat with this many consecutive seeds.")] = 1,
    folds: Annotated[bool, typer.Option("--folds", help="Test on each subject in turn.")] = False,
) -> None:
    """Train a model, then evaluate it and write a report."""
    import torch

    from fastfusion import training

    loaded = training.load_recipe(recipe, overrides or [])
    try:
        results = training.train(loaded, data, out, resume=resume, seeds=seeds, folds=folds, streams=streams)
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        raise typer.Exit(128 + stop.signal_number) from None
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise InputError(
            f"{recipe}: ran out of memory; in a new --out, try a batch_size below {loaded.batch_size}"
        ) from error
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
        for name, member in members.items():
            say(next(score_lines(f"  {name}", member[split])))
        title = split.capitalize() + (" (synthetic data)" if results["synthetic"] else "")
        if members:
            title += ", " + _SERIES[results["series"]].format(len(members))
        for line in score_lines(title, results[split]):
            say(line)
