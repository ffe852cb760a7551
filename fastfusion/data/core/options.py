"""What a user may say about their data."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, get_args

from fastfusion import layouts
from fastfusion.data.core.limits import MAX_PERSONS
from fastfusion.errors import InputError
from fastfusion.settings import NOT_EMPTY, Count, Natural, NonNegative, Settings, between

Modality = Literal["skeleton", "inertial", "rgb"]
SplitBy = Literal["subject", "clip"]
Channels = Literal["xy", "xyz", "xyc", "xyzc"]

MODALITIES: tuple[Modality, ...] = get_args(Modality)


@dataclass(frozen=True, kw_only=True)
class ColumnChoices:
    """What a table's columns hold, where their names and values leave doubt. docs/tables.md describes each."""

    sensor_columns: tuple[str, ...] = ()
    joint_columns: tuple[str, ...] = ()
    time_column: str | None = None
    label_column: str | None = None
    subject_column: str | None = None

    @property
    def column_choices(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(ColumnChoices)}


@dataclass(frozen=True)
class LoadOptions(ColumnChoices, Settings):
    """The options of `load`. None means that the data decides. docs/datasets.md describes each."""

    split: str | None = None
    test_share: Annotated[float, between(0, 0.9)] = 0.2
    split_seed: Natural = 0
    split_by: SplitBy | None = None
    layout: str | layouts.Layout | dict | None = None
    channels: Channels | None = None
    persons: Annotated[int, between(1, MAX_PERSONS)] | None = None
    image_size: tuple[Count, Count] | None = None  # width and height
    min_confidence: NonNegative = 0.1
    inertial_rate: Annotated[float, between(1, 10_000)] = 50.0
    frame_rate: Annotated[float, between(0.1, 10_000)] | None = None
    modalities: Annotated[tuple[Modality, ...], NOT_EMPTY] | None = None
    frame_files: bool | None = None
    complete_only: bool = False
    skip_damaged: bool = False
    cache: bool = True

    def resolved_layout(self) -> layouts.Layout | None:
        try:
            return None if self.layout is None else layouts.resolve(self.layout)
        except ValueError as error:
            raise InputError(str(error)) from error
