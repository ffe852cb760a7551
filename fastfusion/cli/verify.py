"""`fastfusion verify`"""

import json
import math
import os
from importlib.util import find_spec
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from fastfusion.errors import InputError


def verify(
    operators: Annotated[list[str] | None, typer.Argument(help="Operators to check; all by default.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every error as JSON.")] = False,
) -> None:
    """Check every operator's kernels, forward and backward, against float64."""
    import torch

    if find_spec("triton") is None:
        raise InputError("Triton is not installed, so there are no kernels to verify")
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported

    from fastfusion.backend import interpreting
    from fastfusion.verify import all_cases, check, runnable

    cases = all_cases()
    known = sorted({case.operator for case in cases})
    if unknown := sorted(set(operators or ()) - set(known)):
        raise InputError(f"no operator is called {unknown[0]!r}; there are {', '.join(known)}")
    device = torch.device("cpu" if interpreting() else "cuda")
    jobs = [
        (case, dtype) for case in cases if case.operator in (operators or known) for dtype in runnable(case, device)
    ]
    progress = Console(stderr=True)
    verdicts = [
        (case, str(dtype).removeprefix("torch."), check(case, dtype, device))
        for case, dtype in track(jobs, "Verifying", console=progress, transient=True, disable=not progress.is_terminal)
    ]
    failures = sum(not verdict.passed for *_, verdict in verdicts)
    gpu = None if interpreting() else torch.cuda.get_device_name()

    if as_json:
        checks = [
            {
                "operator": case.operator,
                "case": case.label,
                "dtype": dtype,
                "passed": verdict.passed,
                "launches": {"forward": verdict.forward_launches, "backward": verdict.backward_launches},
                "errors": {
                    e.tensor: {
                        "fused": e.fused if math.isfinite(e.fused) else None,
                        "plain": e.plain,
                        "allowed": e.allowed,
                    }
                    for e in verdict.errors
                },
            }
            for case, dtype, verdict in verdicts
        ]
        ran_on = "gpu" if gpu else "interpreter"
        print(json.dumps({"passed": not failures, "ran_on": ran_on, "gpu": gpu, "checks": checks}, indent=2))
    else:
        columns = ("case", "dtype", "worst tensor", "fused", "plain", "allowed", "")
        table = Table(*columns, title="Largest error against float64", box=None)
        for case, dtype, verdict in verdicts:
            worst, outcome = verdict.worst, Text("ok") if verdict.passed else Text("FAILED", "bold red")
            figures = (f"{value:.1e}" for value in (worst.fused, worst.plain, worst.allowed))
            table.add_row(Text(case.name), dtype, worst.tensor, *figures, outcome)
        console = Console()
        Console(width=console.width if console.is_terminal else 160).print(table)
        where = f"on the GPU ({gpu})" if gpu else "in Triton's interpreter on the CPU, which cannot check bfloat16"
        print(f"{len(verdicts) - failures} of {len(verdicts)} checks passed. The kernels ran {where}.")
    if failures:
        raise typer.Exit(1)
