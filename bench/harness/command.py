"""Times the operators and the models against their peers, and prints a table. See also `python -m bench qualify`."""

import argparse
from collections.abc import Iterator, Sequence
from importlib import import_module
from inspect import signature
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType

from bench import models, ops, pipeline
from bench.harness import machine, timing
from bench.harness.problem import measure_problem
from bench.harness.results import NOT_RUN, OK, OURS, SWEEP, Row, read_csv, write_csv
from bench.harness.sources import is_stale, stamped
from bench.harness.tables import every_row, sweep_summary
from bench.ops import sweep
from fastfusion.errors import InputError
from fastfusion.runtime.hardware import tuned_convolutions

WITHOUT_A_GPU = {"cpu", "data", "scaling"}


def _run(name: str, module: ModuleType, options: argparse.Namespace, done: set[str]) -> Iterator[Row]:
    """A benchmark has `problems()`, or its own `measure()`, which takes those of `settings` that it names."""
    settings = {"match": options.match, "peers": not options.ours, "done": done}
    settings |= {"points": options.points, "seed": options.seed}
    if not machine.ON_GPU and name not in WITHOUT_A_GPU:
        yield Row(name, "", "", None, note="needs a GPU", status=NOT_RUN)
        return
    if hasattr(module, "measure"):
        yield from module.measure(
            **{key: settings[key] for key in signature(module.measure).parameters if key in settings}
        )
    for problem in module.problems() if hasattr(module, "problems") else ():
        if options.match in problem.label and problem.label not in done:
            yield from measure_problem(name, problem, settings["peers"])


def _continued(path: Path) -> list[Row]:
    rows, here = read_csv(path), machine.describe()
    if others := {row.machine for row in rows} - {here}:
        raise InputError(f"{path}: cannot be continued (it was measured on {others.pop()}, and this is {here})")
    return rows


def _tables(rows: list[Row]) -> Iterator[str]:
    if others := [row for row in rows if row.benchmark != SWEEP or not row.problem]:
        yield every_row(others)
    if len(others) < len(rows):
        yield sweep_summary(rows)


def main(arguments: Sequence[str]) -> None:
    folders = (ops, models, pipeline)
    available = {file.name: folder.__name__ for folder in folders for file in iter_modules(folder.__path__)}
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(available)}; all by default")
    parser.add_argument("--match", default="", help="only the problems whose label contains this text")
    parser.add_argument("--ours", action="store_true", help="skip the peers")
    parser.add_argument("--warm", action="store_true", help="keep no times: only fill the compilers' caches, and check")
    parser.add_argument("--out", type=Path, help="also write the rows to this CSV file")
    parser.add_argument("--resume", action="store_true", help="keep the rows of --out, and skip their operator calls")
    parser.add_argument("--points", type=int, default=sweep.POINTS, help="of the sweep (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep's points")
    options = parser.parse_args(arguments)
    if options.resume and not options.out:
        parser.error("--resume needs --out")
    if options.points < 1:
        parser.error("--points must be at least 1")
    if unknown := [name for name in options.names if name not in available]:
        parser.error(f"no benchmark is called {unknown[0]!r}; there are {', '.join(available)}")

    rows: dict[tuple[str, ...], Row] = {}

    def keep(row: Row) -> None:
        rows[row.benchmark, row.problem, row.contender, row.job] = row

    timing.brief = options.warm
    try:
        for row in _continued(options.out) if options.resume and options.out.exists() else ():
            keep(row)
        for name in options.names or available:
            module = import_module(f"{available[name]}.{name}")
            done = {r.problem for r in rows.values() if (r.benchmark, r.contender) == (name, OURS) and not is_stale(r)}
            with tuned_convolutions():  # the peers' best setting
                for row in _run(name, module, options, done):
                    if options.warm and row.status == OK:
                        continue
                    keep(stamped(row, machine.describe(), module.__name__))
                    if options.out:  # after every row, so that an interrupted run keeps what it measured
                        write_csv(rows.values(), options.out)
    except InputError as error:
        parser.error(str(error))
    finally:
        if rows:
            print(machine.describe(), *_tables(list(rows.values())), sep="\n\n")
