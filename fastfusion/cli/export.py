"""`fastfusion export`."""

from pathlib import Path
from typing import Annotated

import typer

from fastfusion.cli.output import say


def export(
    runs: Annotated[list[Path], typer.Argument(help="Run folders. Several form an ensemble.")],
    out: Annotated[Path, typer.Option(help="The .onnx file to write.")],
) -> None:
    """Write a run as ONNX, with a predictor that needs only NumPy and onnxruntime. Both are checked against PyTorch."""
    from fastfusion.inference import export

    written = export.export(runs, out)
    say(f"Wrote {out}. In onnxruntime its logits are within {written.model_error:.1e} of PyTorch's.")
    if written.predictor:
        say(
            f"Wrote {written.predictor}, which labels raw arrays with only NumPy and onnxruntime. "
            f"Its log-probabilities are within {written.predictor_error:.1e} of those of `predict`."
        )
    else:
        say("No predictor was written, as it cannot read video.")
    say(f"{export.notes_path(out)} gives the classes, and the preprocessing for other languages.")
