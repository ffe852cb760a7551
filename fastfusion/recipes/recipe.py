"""Recipes: everything that decides a run. The keys of [model] and [input] are the task's own."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from fastfusion.data import LoadOptions
from fastfusion.errors import InputError
from fastfusion.recipes.layers import Layer, Recorded
from fastfusion.recipes.optimizer import OptimizerSettings
from fastfusion.runtime.hardware import Precision
from fastfusion.settings import (
    Count,
    Fraction,
    Idle,
    Natural,
    NonNegative,
    Positive,
    Settings,
    build,
    flatten,
    merge,
    toml_value,
)


class NoEffectError(InputError):
    """A recipe sets a key that its other settings keep from taking effect."""


@dataclass(frozen=True)
class DataSettings(LoadOptions):
    layout: str | None = None  # a name or a file, which can be written back as TOML
    path: str | None = None
    synthetic: bool = False
    test_subjects: tuple[str, ...] = ()
    validation_subjects: tuple[str, ...] = ()

    def idle_keys(self) -> Iterator[Idle]:
        if self.test_subjects:
            yield Idle("test_share", "beside test_subjects", ("test_subjects",))


@dataclass(frozen=True)
class TimelineSettings(Settings):
    """docs/timelines.md describes each key."""

    enabled: bool = False
    idle: tuple[str, ...] = ("idle", "none", "null", "background")
    window: str | None = None
    stride: str | None = None
    windows_per_span: Positive = 2.0

    def idle_keys(self) -> Iterator[Idle]:
        for key in () if self.enabled else ("idle", "window", "stride", "windows_per_span"):
            yield Idle(key, "without --timeline", ("enabled",))

    def is_idle(self, label: str) -> bool:
        return label.casefold() in {name.casefold() for name in self.idle}


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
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
    timeline: TimelineSettings = field(default_factory=TimelineSettings)
    model: Any
    input: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.validation and self.data.validation_subjects:
            raise InputError("give either 'validation' or 'data.validation_subjects', not both")

    def with_changes(self, changes: dict[str, Any]) -> "Recipe":
        """A copy for the same task, with the values of nested tables such as `{"input": {"stream": "bone"}}`."""
        if changes.get("task", self.task) != self.task:
            raise InputError("'task' decides the keys of [model] and [input], so another one needs a recipe of its own")
        tables = {"model": type(self.model), "input": type(self.input)}
        return build_recipe([Recorded(dataclasses.asdict(self)), changes], lambda task: tables)


def build_recipe(layers: Sequence[Layer], tables_of: Callable[[str], Mapping[str, type]]) -> Recipe:
    """`tables_of(task)` gives the dataclasses of "model" and "input".

    A layer that switches something off drops the keys that it inherits for it: `milestones` when it leaves the step
    schedule, or all of [model] when it names another task.
    """
    table: Layer = {}
    ranks: dict[str, int] = {}
    for rank, layer in enumerate(layers):
        if "task" in table and layer.get("task", table["task"]) != table["task"]:
            table.pop("model", None)
        table = merge(table, layer)
        ranks |= dict.fromkeys(flatten(layer), -1 if isinstance(layer, Recorded) else rank)
    return _without_idle_keys(build(Recipe, table, "", **tables_of(str(table.get("task", Recipe.task)))), ranks)


def _without_idle_keys(settings: Any, ranks: Mapping[str, int], prefix: str = "") -> Any:
    """`ranks` has the layer that set each key last."""
    changes = {
        name: _without_idle_keys(inner, ranks, f"{prefix}{name}.")
        for name, inner in vars(settings).items()
        if isinstance(inner, Settings)
    }
    for key, when, switches, neutral in settings.idle_keys():
        value, changes[key] = getattr(settings, key), neutral or getattr(type(settings), key)
        switched_off_in = max([0, *(ranks.get(prefix + switch, 0) for switch in switches)])
        if value != changes[key] and ranks[prefix + key] >= switched_off_in:
            raise NoEffectError(
                f"'{prefix}{key}' = {toml_value(value)} has no effect {when}; "
                f"change that, or set it to {toml_value(changes[key])}"
            )
    return dataclasses.replace(settings, **changes)
