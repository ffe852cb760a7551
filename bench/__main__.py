"""Times the operators and the models against their peers, and prints a table."""

import argparse
import platform
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.metadata import version
from inspect import signature
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType

import pandas as pd
import torch

from bench import models, ops, pipeline
from bench.harness.problem import measure_problem
from bench.harness.ratios import sweep_summary
from bench.harness.results import OURS, SWEEP, Row, markdown, read_csv, write_csv
from bench.ops.sweep import POINTS
from fastfusion.errors import InputError


def _machine() -> str:
    if not torch.cuda.is_available():
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads, torch {torch.__version__}"
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {version('triton')}"


def _run(name: str, module: ModuleType, options: argparse.Namespace, done: set[str]) -> Iterator[Row]:
    """A benchmark has `problems()`, or its own `measure()`, which takes those of `settings` that it names."""
    settings = {"match": options.match, "peers": not options.ours, "timed": not options.warm, "done": done}
    settings |= {"points": options.points, "seed": options.seed}
    if getattr(module, "NEEDS_GPU", hasattr(module, "problems")) and not torch.cuda.is_available():
        yield Row(name, "", "", None, note="needs a GPU")
        return
    if hasattr(module, "measure"):
        yield from module.measure(
            **{key: settings[key] for key in signature(module.measure).parameters if key in settings}
        )
    for problem in module.problems() if hasattr(module, "problems") else ():
        if options.match in problem.label and problem.label not in done:
            yield from measure_problem(name, problem, settings["peers"], settings["timed"])


def _tables(rows: list[Row]) -> Iterator[str]:
    swept = [row for row in rows if row.benchmark == SWEEP and row.problem]
    if len(swept) < len(rows):
        yield markdown([row for row in rows if row not in swept])
    if swept:
        yield sweep_summary(pd.DataFrame(swept).astype(dict.fromkeys(("value", "peak_mib", "floor_us"), float)))


def main(arguments: Sequence[str] | None = None) -> None:
    folders = (ops, models, pipeline)
    available = {file.name: folder.__name__ for folder in folders for file in iter_modules(folder.__path__)}
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="files of bench/ to run; all by default")
    parser.add_argument("--match", default="", help="only the problems whose label contains this text")
    parser.add_argument("--ours", action="store_true", help="skip the peers")
    parser.add_argument("--warm", action="store_true", help="only compile and check, to fill the compilers' caches")
    parser.add_argument("--out", type=Path, help="also write the rows to this CSV file")
    parser.add_argument("--resume", action="store_true", help="keep the rows of --out, and skip their operator calls")
    parser.add_argument("--points", type=int, default=POINTS, help="how many the sweep draws (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep's points")
    options = parser.parse_args(arguments)
    if options.resume and not options.out:
        parser.error("--resume needs --out")
    if options.points < 1:
        parser.error("--points must be at least 1")
    if unknown := [name for name in options.names if name not in available]:
        parser.error(f"no benchmark is called {unknown[0]!r}; there are {', '.join(available)}")
    modules = {name: import_module(f"{available[name]}.{name}") for name in options.names or available}

    torch.backends.cudnn.benchmark = True  # the peers' best setting
    rows: dict[tuple[str, str, str], Row] = {}
    try:
        for row in read_csv(options.out, _machine()) if options.resume and options.out.exists() else ():
            rows[row.benchmark, row.problem, row.contender] = row
        for name, module in modules.items():
            done = {problem for benchmark, problem, contender in rows if (benchmark, contender) == (name, OURS)}
            for row in _run(name, module, options, done):
                rows[row.benchmark, row.problem, row.contender] = row
                if options.out:  # after every row, so that an interrupted run keeps what it measured
                    write_csv(rows.values(), options.out, _machine())
    except InputError as error:
        parser.error(str(error))
    finally:
        if rows:
            print(_machine(), *_tables(list(rows.values())), sep="\n\n")


if __name__ == "__main__":
    main()
