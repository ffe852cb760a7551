"""Times the operators and the models against their peers, and prints a table."""

import argparse
import platform
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import version
from inspect import signature
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType

import torch

import bench
from bench.problem import measure_problem
from bench.results import Row, markdown, write_csv


def _machine() -> str:
    if not torch.cuda.is_available():
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads, torch {torch.__version__}"
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {version('triton')}"


def _is_benchmark(module: ModuleType) -> bool:
    return hasattr(module, "problems") or hasattr(module, "measure")


def _run(name: str, module: ModuleType, options: argparse.Namespace) -> Iterator[Row]:
    """A benchmark has `problems()`, or its own `measure()`, which may take `match`, `peers` and `timed`."""
    settings = {"match": options.match, "peers": not options.ours, "timed": not options.warm}
    if hasattr(module, "measure"):
        yield from module.measure(
            **{key: settings[key] for key in signature(module.measure).parameters if key in settings}
        )
    if hasattr(module, "problems"):
        if not torch.cuda.is_available():
            yield Row(name, "", "", None, note="needs a GPU")
            return
        for problem in module.problems():
            if options.match in problem.label:
                yield from measure_problem(name, problem, settings["peers"], settings["timed"])


def main() -> None:
    available = [module.name for module in iter_modules(bench.__path__) if not module.name.startswith("_")]
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="files of bench/ to run; all by default")
    parser.add_argument("--match", default="", help="only the problems whose label contains this text")
    parser.add_argument("--ours", action="store_true", help="skip the peers")
    parser.add_argument("--warm", action="store_true", help="only compile and check, to fill the compilers' caches")
    parser.add_argument("--out", type=Path, help="also write the rows to this CSV file")
    options = parser.parse_args()
    modules = {name: import_module(f"bench.{name}") for name in options.names or available if name in available}
    if unknown := [name for name in options.names if name not in modules or not _is_benchmark(modules[name])]:
        known = [name for name in available if _is_benchmark(import_module(f"bench.{name}"))]
        parser.error(f"no benchmark is called {unknown[0]!r}; there are {', '.join(known)}")

    torch.backends.cudnn.benchmark = True  # the peers' best setting
    rows: list[Row] = []
    try:
        for name, module in modules.items():
            for row in _run(name, module, options):
                rows.append(row)
                if options.out:  # after every row, so that an interrupted run keeps what it measured
                    write_csv(rows, options.out, _machine())
    finally:
        print(f"{_machine()}\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()
