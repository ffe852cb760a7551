"""Options that several commands share."""

from typing import Annotated, Literal

import typer

DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
PrecisionOption = Annotated[
    Literal["float32", "bfloat16", "float16", "auto"], typer.Option(help="auto is the GPU's fastest.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
