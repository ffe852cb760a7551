"""Recipes: everything that decides a run, from a TOML file and `--set` values."""

import dataclasses
import difflib
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fastfusion import settings
from fastfusion.data import LoadOptions
from fastfusion.errors import InputError
from fastfusion.recipes.optimizer import OptimizerSettings
from fastfusion.runtime.hardware import Precision
from fastfusion.settings import Count, Fraction, Natural, NonNegative
from fastfusion.tasks.base import TASKS, task_class

SHIPPED = Path(__file__).parent
MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class DataSettings(LoadOptions):
    layout: str | None = None  # a name or a file, which can be written back as TOML
    path: str | None = None
    synthetic: bool = False
    test_subjects: tuple[str, ...] = ()
    validation_subjects: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """docs/recipes.md describes each key."""

    task: str = "maformer"
    description: str = ""
    epochs: Count = 60
    batch_size: Count = 32
    seed: Natural = 0
    passes: Count = 1
    min_steps_per_epoch: Count = 1
    label_smoothing: Fraction = 0.0
    balanced_sampling: bool = False
    weight_average: Fraction = 0.0
    init_from: str | None = None
    validation: Fraction = 0.0
    keep: Literal["best", "last"] = "best"
    test: bool = True
    report: bool = True
    precision: Precision = "auto"
    device: str = "auto"
    cuda_graph: bool = True
    checkpoint_seconds: NonNegative = 120.0
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    data: DataSettings = field(default_factory=DataSettings)
    model: Any
    input: Any

    def __post_init__(self) -> None:
        if self.validation and self.data.validation_subjects:
            raise InputError("give either 'validation' or 'data.validation_subjects', not both")

    def with_changes(self, changes: dict[str, Any]) -> "Recipe":
        """A copy with the values of nested tables such as `{"input": {"stream": "bone"}}`."""
        return _build(settings.merge(dataclasses.asdict(self), changes))


def shipped_recipes() -> dict[str, str]:
    """Each shipped recipe's name and description."""
    return {path.stem: _read_toml(path)["description"] for path in sorted(SHIPPED.glob("*.toml"), key=lambda p: p.stem)}


def load_recipe(source: str | Path, overrides: Iterable[str] = ()) -> Recipe:
    """`source` is a shipped recipe's name or a TOML file, and each override has the form `optimizer.lr=0.05`."""
    path = _locate(str(source), Path())
    overrides = list(overrides)
    try:
        changes = settings.parse_overrides(overrides)
    except InputError as error:
        raise InputError(f"--set {error}") from None
    table = _read_with_parents(path)
    try:
        return _build(settings.merge(table, changes))
    except InputError as error:
        raise InputError(f"{source}{' with --set' if overrides else ''}: {error}") from None


def _build(table: dict[str, Any]) -> Recipe:
    name = str(table.get("task", Recipe.task))
    if name not in TASKS:
        raise InputError(f"'task' must be one of {', '.join(TASKS)}, not '{name}'")
    task = task_class(name)
    return settings.build(Recipe, table, model=task.ModelSettings, input=task.InputSettings)


def _locate(source: str, folder: Path) -> Path:
    names = sorted(path.stem for path in SHIPPED.glob("*.toml"))
    if source in names:
        return SHIPPED / f"{source}.toml"
    path = folder / Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        raise InputError(f"{path}: is a folder, not a recipe file")
    close = difflib.get_close_matches(source.lower(), names, n=1, cutoff=0.8)
    hint = f"did you mean {close[0]}?" if close else f"the shipped recipes are {', '.join(names)}"
    raise InputError(f"{path}: no such recipe or file; {hint}")


def _read_with_parents(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path.resolve() in children:
        raise InputError(f"{path}: extends itself")
    table = _read_toml(path)
    if "extends" not in table:
        return table
    try:
        parent = _locate(str(table.pop("extends")), path.parent)
    except InputError as error:
        raise InputError(f"{path}: extends {error}") from None
    return settings.merge(_read_with_parents(parent, (*children, path.resolve())), table)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: is larger than 1 MiB, so it is no recipe")
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: is not valid TOML: {error}") from error
    if not table:
        raise InputError(f"{path}: is empty")
    return table
