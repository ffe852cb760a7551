"""Checks and times everything that only a GPU can show, the most valuable first. Run it again to go on."""

import argparse
import math
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from fastfusion.bench.harness import machine
from fastfusion.bench.harness.results import PUBLISHED, Row, read_csv
from fastfusion.bench.qualify.jobs import Backlog, Job, Stage
from fastfusion.bench.qualify.ledger import Ledger
from fastfusion.bench.qualify.runner import Runner
from fastfusion.bench.qualify.stages import STAGES
from fastfusion.bench.qualify.summary import failures, summary
from fastfusion.errors import InputError
from fastfusion.files import writing

LISTING = "listing its jobs"
WINDING_UP_SECONDS = 8
CONTEXT_GIB = 0.6  # what a process holds on the GPU before its first tensor
GIB_FOR_EACH_PROCESS = 4


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench qualify", description=__doc__)
    names = ", ".join(stage.name for stage in STAGES)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {names}; all by default")
    parser.add_argument("--minutes", type=float, default=math.inf, help="end within this time")
    parser.add_argument("--match", default="", help="only the jobs whose name contains this text")
    parser.add_argument("--out", type=Path, help="the folder for the rows and the log (default: bench/)")
    parser.add_argument("--processes", type=int, help="how many jobs run at once (default: up to one for each core)")
    parser.add_argument("--rehearse", action="store_true", help="run every stage at toy size; needs no GPU")
    return parser


def _fail_to_list(stage: Stage, toy: bool) -> Iterable[Row]:
    list(stage.jobs(toy))
    return ()


def _jobs(stage: Stage, toy: bool) -> Iterator[Job]:
    """If a benchmark cannot even be imported, that is one failed job and the rest goes on."""
    try:
        yield from stage.jobs(toy)
    except Exception:
        yield Job(stage.name, LISTING, partial(_fail_to_list, stage, toy), "")


def _environment() -> dict[str, str]:
    """The shipped settings are what is measured, and each process keeps to one core."""
    unwanted = ("FASTFUSION_BACKEND", "FASTFUSION_TUNING", "FASTFUSION_NVTX")
    environment = {name: value for name, value in os.environ.items() if name not in unwanted}
    threads = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    return environment | threads | {"TRITON_INTERPRET": "0" if machine.ON_GPU else "1"}


def _open_ledger(folder: Path, rehearsal: bool) -> Ledger:
    """It goes on from its own file, or else from the published rows of this kind of GPU."""
    gpu = machine.short_name(machine.describe()).lower()
    path = folder / f"{'rehearsal' if rehearsal else re.sub('[^a-z0-9]+', '-', gpu)}.csv"
    earlier = next((file for file in (path, PUBLISHED / path.name) if file.exists()), None)
    rows = read_csv(earlier) if earlier else ()
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return Ledger(path, machine.describe(), rows)


def _qualify(options: argparse.Namespace, folder: Path, deadline: float) -> int:
    stages = [stage for stage in STAGES if stage.name in options.stages or not options.stages]
    jobs = [job for stage in stages for job in _jobs(stage, options.rehearse) if options.match in job.name]
    if not jobs:
        raise InputError(f"no job's name contains {options.match!r}")
    ledger = _open_ledger(folder, options.rehearse)
    whole_stages = {stage.name for stage in stages} - {job.stage for job in jobs if job.name == LISTING}
    waiting = ledger.plan(jobs, () if options.match else whole_stages)
    free = torch.cuda.mem_get_info()[0] / 2**30 if machine.ON_GPU else math.inf
    processes = options.processes or math.ceil(min(len(os.sched_getaffinity(0)), free / GIB_FOR_EACH_PROCESS))
    backlog = Backlog(stages, waiting, processes, max(free - CONTEXT_GIB * processes, 1))
    print(f"{ledger.machine}: {len(waiting)} of {len(jobs)} jobs to run, in {processes} processes", flush=True)
    try:
        with (folder / "qualify.log").open("a", encoding="utf-8") as log:
            Runner(backlog, ledger, _environment(), log).run(deadline)
    finally:
        where = f"The rows are in {ledger.path}, and the output of whatever failed is in qualify.log beside it."
        print("", summary(ledger.rows, stages), "", where, sep="\n")
        if options.rehearse:
            print("This was a rehearsal at toy size, so its figures mean nothing.")
    return int(bool(failures(ledger.rows, stages)))


def main(arguments: Sequence[str], started: float) -> int:
    parser = _parser()
    options, names = parser.parse_args(arguments), [stage.name for stage in STAGES]
    if unknown := [name for name in options.stages if name not in names]:
        parser.error(f"no stage is called {unknown[0]!r}; there are {', '.join(names)}")
    if not options.minutes > 0 or (options.processes is not None and options.processes < 1):
        parser.error("--minutes and --processes must be above zero")
    if not options.rehearse and not machine.ON_GPU:
        parser.error("PyTorch sees no GPU; --rehearse runs every stage without one, at toy size")
    if options.rehearse and options.out and options.out.resolve() == PUBLISHED:
        parser.error("a rehearsal does not write into the published results; give another --out")
    folder = options.out or (Path(tempfile.mkdtemp(prefix="rehearsal-")) if options.rehearse else PUBLISHED)
    try:
        return _qualify(options, folder, started + 60 * options.minutes - WINDING_UP_SECONDS)
    except InputError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return 130
