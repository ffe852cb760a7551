"""What a user may say about their data."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, get_args

from fastfusion import layouts
from fastfusion.data.core.limits import MAX_PERSONS
from fastfusion.errors import InputError

Modality = Literal["skeleton", "inertial", "rgb"]
Channels = Literal["xy", "xyz", "xyc", "xyzc"]

MODALITIES: tuple[Modality, ...] = get_args(Modality)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_range(name: str, value: object, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    if not isinstance(value, int if whole else int | float) or not low <= value <= high or math.isinf(value):
        bounds = f"from {low:,} to {high:,}" if high < math.inf else f"of at least {low}"
        raise InputError(f"{name} must be a {'whole ' if whole else ''}number {bounds}, not {value!r}")


@dataclass(frozen=True)
class LoadOptions:
    """The options of `load`. None means that the data decides. docs/datasets.md describes each."""

    split: str | None = None
    test_share: float = 0.2
    split_seed: int = 0
    layout: str | None = None
    channels: Channels | None = None
    persons: int | None = None
    image_size: tuple[int, ...] | None = None
    min_confidence: float = 0.1
    inertial_rate: float = 50.0
    modalities: tuple[Modality, ...] | None = None
    complete_only: bool = False
    skip_damaged: bool = False
    cache: bool = True

    def __post_init__(self) -> None:
        check_range("test_share", self.test_share, 0, 0.9)
        check_range("split_seed", self.split_seed, 0, whole=True)
        check_range("min_confidence", self.min_confidence, 0)
        check_range("inertial_rate", self.inertial_rate, 1, 10_000)
        if self.channels is not None:
            check_choice("channels", self.channels, get_args(Channels))
        if self.persons is not None:
            check_range("persons", self.persons, 1, MAX_PERSONS, whole=True)
        if self.image_size is not None:
            object.__setattr__(self, "image_size", tuple(self.image_size))
            if len(self.image_size) != 2:
                raise InputError(f"image_size must be [width, height], not {list(self.image_size)}")
            for side in self.image_size:
                check_range("each side of image_size", side, 1)
        if self.modalities is not None:
            object.__setattr__(self, "modalities", tuple(self.modalities))
            for modality in self.modalities or [None]:
                check_choice("each of modalities", modality, MODALITIES)

    def resolved_layout(self) -> layouts.Layout | None:
        try:
            return None if self.layout is None else layouts.resolve(self.layout)
        except ValueError as error:
            raise InputError(str(error)) from error
