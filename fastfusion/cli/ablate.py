"""`fastfusion ablate`."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from fastfusion.cli.options import DataOption, JsonOption, RecipeArgument, ResumeOption, SeedsOption, SetOption
from fastfusion.cli.output import say, say_json
from fastfusion.cli.stopping import stopping_cleanly
from fastfusion.files import counted


def ablate(
    recipe: RecipeArgument,
    out: Annotated[Path, typer.Option(help="The folder to create, with a run for each variant.")],
    data: DataOption = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="'KEY=VALUE ...'",
            help="One variant's settings, or another model as task=NAME or recipe=NAME. Repeatable. "
            "By default, the paper's ablations.",
        ),
    ] = None,
    overrides: SetOption = None,
    seeds: SeedsOption = 3,
    resume: ResumeOption = False,
    as_json: JsonOption = False,
) -> None:
    """Train a recipe and variants of it or other models, and print their accuracy, parameters and FLOPs."""
    from fastfusion import training

    loaded = training.load_recipe(recipe, ["report=false", *(overrides or [])])
    with stopping_cleanly(recipe, loaded.batch_size):
        results = training.ablate(loaded, data, out, vary or (), overrides=overrides or (), seeds=seeds, resume=resume)
    if as_json:
        say_json(results)
        return
    for line in table_lines(results):
        say(line)


def table_lines(results: Mapping[str, Any]) -> Iterator[str]:
    """Markdown, padded so that it reads well in a terminal too."""
    rows = [
        ["Variant", "Parameters", "MFLOPs", "Top-1, %", "Difference", "Beyond noise"],
        *map(_cells, results["table"]),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        yield f"| {' | '.join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))} |"
    yield ""
    synthetic = " of synthetic data" if results["synthetic"] else ""
    seeds = counted(results["seeds"], "seed")
    yield f"On the {results['split']} clips{synthetic}, from {seeds}. FLOPs are for one clip."
    if results["seeds"] > 1:
        yield "Top-1 is the mean ± deviation; a difference from the baseline has its 95% confidence interval."
    else:
        yield "One seed cannot tell a difference from noise."


def _cells(row: Mapping[str, Any]) -> list[str]:
    top1, change, verdict = f"{100 * row['top1']:.1f}", "", ""
    if "deviation" in row:
        top1 += f" ± {100 * row['deviation']['top1']:.1f}"
    if difference := row.get("difference"):
        mean, margin = difference["mean"], difference["margin"]
        change = f"{100 * mean:+z.1f}" + ("" if margin is None else f" ± {100 * margin:.1f}")
        verdict = "unknown" if margin is None else "no" if abs(mean) <= margin else "better" if mean > 0 else "worse"
    variant = re.sub(r"[\\|`*<\[&]", r"\\\g<0>", row["variant"])
    return [variant, f"{row['parameters']:,}", f"{row['flops'] / 1e6:,.1f}", top1, change, verdict]
