"""`fastfusion evaluate`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from fastfusion.cli.options import DeviceOption, JsonOption, PrecisionOption
from fastfusion.cli.output import say, say_json, score_lines


def evaluate(
    runs: Annotated[list[Path], typer.Argument(help="Run folders. Several form an ensemble.")],
    data: Annotated[Path | None, typer.Option(help="Other data than the run trained on.")] = None,
    split: Annotated[Literal["test", "validation"], typer.Option(help="The clips to score.")] = "test",
    device: DeviceOption = "auto",
    precision: PrecisionOption = "float32",
    as_json: JsonOption = False,
) -> None:
    """Score a run, or an ensemble of runs, on clips that it did not train on."""
    from fastfusion import training

    evaluation = training.evaluate(runs, data, split=split, device=device, precision=precision)
    notes = evaluation.notes
    if as_json:
        say_json({split: evaluation.scores(), "notes": notes, "predictions": evaluation.predictions()})
        return
    for line in (*notes, *score_lines(split.capitalize(), evaluation.scores())):
        say(line)
