"""`fastfusion tune`"""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fastfusion.cli.output import say
from fastfusion.errors import InputError

if TYPE_CHECKING:
    from fastfusion.tuning import Outcome


def _report(outcome: "Outcome") -> None:
    result = f"{outcome.speedup:.2f} times as fast" if outcome.changes else "the shipped settings stay"
    say(f"{outcome.call}: {result}")
    for refusal in outcome.refused:
        say(f"  refused {refusal}")


def tune(
    workloads: Annotated[
        list[str],
        typer.Argument(
            help="maformer:BxCxTxVxP, csa:BxCxHxW, csa_nchw:BxCxHxW, beta_attention:BxHxLxD, axis_attention:BxNxTxHxD"
        ),
    ],
    out: Annotated[Path, typer.Option(help="The table to write, or to add to.")] = Path("tuning.json"),
    precision: Annotated[Literal["bfloat16", "float16", "float32"], typer.Option()] = "bfloat16",
) -> None:
    """Search for faster launch settings on this GPU, at the given sizes."""
    import torch

    from fastfusion import tuning
    from fastfusion.runtime.hardware import choose_device
    from fastfusion.tuning.search import require_kernels
    from fastfusion.tuning.workloads import workload

    device = choose_device()
    steps = [workload(text, getattr(torch, precision), device) for text in workloads]
    if device.type != "cuda":
        raise InputError("tuning times the kernels on a GPU, and there is none")
    require_kernels(device)
    tuning.tune(lambda: [step() for step in steps], out, report=_report)
    say(f"To use the table: export FASTFUSION_TUNING={shlex.quote(str(out.absolute()))}")
