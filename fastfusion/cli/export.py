"""`fastfusion export`."""

from pathlib import Path
from typing import Annotated

import typer

from fastfusion.cli.output import say


def export(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    out: Annotated[Path, typer.Option(help="The .onnx file to write.")],
) -> None:
    """Write a run as ONNX, checked against PyTorch, with notes on its preprocessing."""
    from fastfusion.inference.export import export_onnx, notes_path

    error = export_onnx(run, out)
    say(f"Wrote {out}. In onnxruntime its logits are within {error:.1e} of PyTorch's.")
    say(f"{notes_path(out)} gives the classes and the preprocessing to repeat.")
