"""What a user may say about their data."""

from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from fastfusion import layouts
from fastfusion.data.core.limits import MAX_PERSONS
from fastfusion.errors import InputError
from fastfusion.settings import NOT_EMPTY, Count, Natural, NonNegative, Settings, between

Modality = Literal["skeleton", "inertial", "rgb"]
SplitBy = Literal["subject", "clip"]
Channels = Literal["xy", "xyz", "xyc", "xyzc"]

MODALITIES: tuple[Modality, ...] = get_args(Modality)


@dataclass(frozen=True)
class LoadOptions(Settings):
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
    complete_only: bool = False
    skip_damaged: bool = False
    cache: bool = True

    def resolved_layout(self) -> layouts.Layout | None:
        try:
            return None if self.layout is None else layouts.resolve(self.layout)
        except ValueError as error:
            raise InputError(str(error)) from error
