"""The stages that check results: `verify`'s cases, by themselves and under compute-sanitizer."""

import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from importlib import import_module
from itertools import chain, zip_longest
from pkgutil import iter_modules

import torch

from fastfusion import verify
from fastfusion.bench.harness.machine import DEVICE, release_memory
from fastfusion.bench.harness.results import FAILED, NOT_RUN, OK, OURS, Row
from fastfusion.bench.qualify.jobs import Job
from fastfusion.bench.qualify.self_checks import self_check_jobs
from fastfusion.verify.calls import differentiate, draw_arguments, fused

TOY_OPERATOR = "temporal_shift"
SANITIZER_TOOLS = ("memcheck", "racecheck")
_CLEAN = re.compile(r"SUMMARY: 0 (errors|hazards)")


@cache
def _table() -> dict[str, list[tuple[verify.Case, str]]]:
    """Each operator's cases, with the modules that list them."""
    table, package = defaultdict(list), import_module("fastfusion.verify.cases")
    for module in (f"{package.__name__}.{file.name}" for file in iter_modules(package.__path__)):
        for case in getattr(import_module(module), "CASES", ()):
            table[case.operator].append((case, module))
    return dict(table)


def operators(toy: bool) -> dict[str, str]:
    """Each operator that has cases, and what a check of it covers."""
    return {
        name: f"fastfusion.ops.{name} {cases[0][1]} fastfusion.verify.check"
        for name, cases in _table().items()
        if name == TOY_OPERATOR or not toy
    }


def _check(operator: str, index: int) -> Iterator[Row]:
    (case, _), device = _table()[operator][index], torch.device(DEVICE)
    for dtype, place, backend in verify.checks(case, device):
        verdict = verify.check(case, dtype, place, backend)
        label = f"{case.name}, {backend}, {str(dtype).removeprefix('torch.')}"
        worst, status = verdict.worst, OK if verdict.passed else FAILED
        note = verdict.fault or f"{worst.tensor} is off by {worst.fused:.1e}, and may be by {worst.allowed:.1e}"
        yield Row("verify", label, OURS, worst.fused / worst.allowed, "of the allowance", note=note, status=status)
    release_memory()


def verify_jobs(toy: bool) -> Iterator[Job]:
    """The operators take turns, so that a short run reaches all of them and two processes seldom compile alike."""
    by_operator = [
        [
            Job("verify", case.name, partial(_check, operator, index), covers, gib=4 if case.gpu_only else 0.25)
            for index, (case, _) in enumerate(_table()[operator][: 2 if toy else None])
        ]
        for operator, covers in operators(toy).items()
    ]
    return filter(None, chain.from_iterable(zip_longest(*by_operator, self_check_jobs(toy))))


def _sanitize(tool: str, operator: str) -> Iterator[Row]:
    row = partial(Row, "sanitizer", f"{tool}, {operator}", OURS, None, "")
    toolkit = f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"
    if not (sanitizer := shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)):
        yield row(note="compute-sanitizer is not installed", status=NOT_RUN)
        return
    # Libraries probe the driver with calls that are meant to fail, which would count as errors.
    options = ["--tool", tool, "--report-api-errors", "no", "--error-exitcode", "1", "--print-limit", "20"]
    done = subprocess.run(
        [sanitizer, *options, sys.executable, "-m", __name__, operator],
        # torch's allocator would hide a stray access inside one of its large blocks.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    print(done.stdout)
    last_lines = " ".join(line.strip("= ") for line in done.stdout.splitlines()[-2:])
    if "Device not supported" in done.stdout or (DEVICE == "cpu" and "instrumented API call" in done.stdout):
        yield row(note="compute-sanitizer does not support this device", status=NOT_RUN)
    else:
        yield row(note=last_lines, status=OK if done.returncode == 0 and _CLEAN.search(done.stdout) else FAILED)


def sanitizer_jobs(toy: bool) -> Iterator[Job]:
    for tool in SANITIZER_TOOLS[: 1 if toy else None]:
        for operator, covers in operators(toy).items():
            yield Job("sanitizer", f"{tool}, {operator}", partial(_sanitize, tool, operator), covers, seconds=900)


def _launch_small_cases(operator: str) -> None:
    """What compute-sanitizer watches: each small case once, in its last dtype, without the slow references."""
    for case, _ in _table()[operator]:
        for dtype in () if case.gpu_only else verify.runnable(case, torch.device(DEVICE))[-1:]:
            arguments = draw_arguments(case, dtype, DEVICE)
            differentiate(fused(case)(**arguments), arguments)
            release_memory()
            print("ran", case.name, flush=True)


if __name__ == "__main__":
    _launch_small_cases(sys.argv[1])
