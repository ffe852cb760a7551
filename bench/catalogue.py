"""The names that `fastfusion bench` takes, and what each measures on this machine."""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from importlib import import_module
from inspect import signature
from typing import Any, NamedTuple

from fastfusion.bench.harness import machine
from fastfusion.bench.harness.problem import measure_problem
from fastfusion.bench.harness.results import Row
from fastfusion.bench.ops import shapes
from fastfusion.errors import InputError

# Beside the operators: the module for a GPU, and the one for a CPU. Each has a function `measure`.
_MODULES: dict[str, tuple[str, str | None]] = {
    "data": ("pipeline.data", "pipeline.data"),
    "scaling": ("pipeline.scaling", "pipeline.scaling"),
    "sweep": ("ops.sweep", "ops.sweep"),
    "maformer": ("models.maformer", "models.maformer_cpu"),
    "ucfformer": ("models.ucfformer", "models.ucfformer"),
    "live_window": ("models.live_window", "models.live_window"),
    "converted": ("models.converted", "models.converted"),
    "single_clip": ("models.single_clip", None),
    "first_step": ("models.first_step", None),
    "fusions": ("models.fusions", None),
    "replay": ("ops.replay", None),
    "tuner": ("ops.tuner", None),
    "epoch_rate": ("pipeline.epoch_rate", None),
    "video_feed": ("pipeline.video_feed", None),
}
_OPERATORS = ("csa", "mag", "axis_attention", "beta_attention", "batch_norm", "pooled_attention", "align_modalities")
CPU = "cpu"
CPU_TABLE = (*_OPERATORS, "maformer", "ucfformer", "live_window")
"""What the name `CPU` stands for."""


class Benchmark(NamedTuple):
    name: str
    measure: Callable[[], Iterator[Row]]
    covers: str


def overview() -> tuple[str, ...]:
    """On a GPU, the kernels of a whole model would take minutes to compile."""
    return _OPERATORS if machine.ON_GPU else (*_OPERATORS, "maformer")


def expand(names: Sequence[str]) -> list[str]:
    known = [*shapes.OPERATORS, *_MODULES, CPU]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"no benchmark is called {unknown[0]!r}; there are {', '.join(known)}")
    expanded = dict.fromkeys(part for name in names for part in (CPU_TABLE if name == CPU else [name]))
    return sorted(expanded, key=lambda name: name != "data")  # before a peer changes this process's allocator


def _listed(name: str, module: Any, match: str = "", peers: bool = True, done: Container[str] = ()) -> Iterator[Row]:
    """An operator's own list of problems, which are sized for a GPU."""
    if hasattr(module, "measure"):
        yield from module.measure(match)
    for problem in module.problems():
        if match in problem.label and problem.label not in done:
            yield from measure_problem(name, problem, peers)


def find(name: str, **settings: Any) -> Benchmark:
    """Its function gets those of `settings` that it names. A shape or dtype that it would ignore is refused."""
    if settings.get("shape"):
        shapes.check(name, settings["shape"])
    if name in shapes.OPERATORS:
        module = import_module(shapes.OPERATORS[name].build.__module__)
        chosen = any(settings.get(key) for key in ("shape", "dtype", "quick"))
        has_list = machine.ON_GPU and module.__name__.endswith(f".{name}")
        measure: Any = partial(_listed, name, module) if has_list and not chosen else partial(shapes.measure, name)
    elif path := _MODULES[name][not machine.ON_GPU]:
        measure = (module := import_module(f"fastfusion.bench.{path}")).measure
    else:
        raise InputError(f"{name} measures what only a GPU does, and PyTorch sees none")
    taken = {key: value for key, value in settings.items() if key in signature(measure).parameters}
    if settings.get("dtype") and "dtype" not in taken:
        raise InputError(f"{name} takes no --dtype")
    return Benchmark(name, partial(measure, **taken), module.__name__)
