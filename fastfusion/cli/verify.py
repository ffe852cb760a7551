"""`fastfusion verify`"""

import math
import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fastfusion import backend
from fastfusion.cli.output import say_json
from fastfusion.errors import InputError

if TYPE_CHECKING:
    import torch

    from fastfusion.verify import Verdict

_ROW = "{:<6}  {:<7}  {:<8}  {:>7}  {:>7}  {:>7}  {:<15}  {}"
_HEADING = _ROW.format("", "backend", "dtype", "error", "plain", "allowed", "worst tensor", "case")


def _device_of_the_kernels() -> "torch.device":
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported
    if backend.interpreting():
        return torch.device("cpu")
    if reason := backend._obstacle(torch.empty(0, device="cuda")):
        raise InputError(f"the kernels cannot be verified on {torch.cuda.get_device_name()}: {reason}")
    return torch.device("cuda")


def _row(name: str, form: str, dtype: str, verdict: "Verdict") -> str:
    figures = ["-"] * 4
    if verdict.errors:
        worst = verdict.worst
        figures = [*(f"{value:.1e}" for value in (worst.fused, worst.plain, worst.allowed)), worst.tensor]
    label = f"{name} ({verdict.fault})" if verdict.fault else name
    return _ROW.format("ok" if verdict.passed else "FAILED", form, dtype, *figures, label)


def _fields(verdict: "Verdict") -> dict[str, Any]:
    return {
        "passed": verdict.passed,
        "fault": verdict.fault,
        "launches": {"forward": verdict.forward_launches, "backward": verdict.backward_launches},
        "errors": {
            e.tensor: {"fused": e.fused if math.isfinite(e.fused) else None, "plain": e.plain, "allowed": e.allowed}
            for e in verdict.errors
        },
    }


def verify(
    operators: Annotated[list[str] | None, typer.Argument(help="Operators to check; all by default.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every error as JSON.")] = False,
) -> None:
    """Check every operator's Triton and CPU kernels, forward and backward, against float64."""
    import torch

    device = _device_of_the_kernels()
    gpu = torch.cuda.get_device_name() if device.type == "cuda" else None

    from fastfusion.runtime.hardware import gpu_is_lost
    from fastfusion.verify import Verdict, all_cases, check, checks
    from fastfusion.verify.calls import cause

    known = sorted({case.operator for case in all_cases()})
    if unknown := sorted(set(operators or ()) - set(known)):
        raise InputError(f"no operator is called {unknown[0]!r}; there are {', '.join(known)}")
    jobs = [
        (case, *how) for case in all_cases() if case.operator in (operators or known) for how in checks(case, device)
    ]
    if gpu:
        ran_on, where = "gpu", f"The kernels ran on the GPU ({gpu})."
    elif find_spec("triton"):
        ran_on, where = "interpreter", "The kernels ran in Triton's interpreter, which cannot check them in bfloat16."
    else:
        ran_on, where = "cpu", "Only the CPU kernels ran, since Triton is not installed."
        if not (jobs := [job for job in jobs if job[-1] == "cpu"]):
            raise InputError("Triton is not installed, and these operators have no CPU kernels to verify")

    results: list[dict[str, Any]] = []
    typer.echo(_HEADING, err=as_json)
    for case, dtype, place, form in jobs:
        try:
            verdict = check(case, dtype, place, form)
        except Exception as error:
            verdict = Verdict([], fault=f"{type(error).__name__}: {cause(error)}")
        precision = str(dtype).removeprefix("torch.")
        typer.secho(_row(case.name, form, precision, verdict), err=as_json, fg=None if verdict.passed else "red")
        names = {"operator": case.operator, "case": case.label, "backend": form, "dtype": precision}
        results.append(names | _fields(verdict))
        if gpu_is_lost():
            typer.echo(
                "Nothing more can run on the GPU in this process, so the other checks were not made.", err=as_json
            )
            break

    passes = sum(result["passed"] for result in results)
    typer.echo(f"{passes} of {len(jobs)} checks passed. {where}", err=as_json)
    if as_json:
        say_json({"passed": passes == len(jobs), "ran_on": ran_on, "gpu": gpu, "checks": results})
    if passes < len(jobs):
        raise typer.Exit(1)
