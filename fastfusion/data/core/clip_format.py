"""Everything that decides how a raw recording becomes a stored clip. A run keeps it, so prediction repeats it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fastfusion.data.core.options import ColumnChoices
from fastfusion.layouts import Layout
from fastfusion.settings import Settings


@dataclass(frozen=True)
class ClipFormat(ColumnChoices, Settings):
    """
    Attributes:
        layout: None without skeletons.
        channels: "xy", "xyz", "xyc" or "xyzc", where c is confidence.
        persons: bodies in a batch. Clips with more keep the most active; clips with fewer are padded with zeros.
        min_confidence: a joint below this is missing.
        image_size: width and height, where coordinates are shares of the image's sides.
        y_down: whether y points down in the files. In the store it points up.
        rescale: whether each clip is scaled to a standard body size, whatever its unit.
        frame_rate: the skeletons' frames a second, if known. Files with a clock are brought to it.
        inertial_clock: whether `inertial_rate` is known to be the clips' rate, and not only assumed.
        inertial_channels: 0 without inertial data.
        inertial_rate: samples per second, to which sensor files with a time column are resampled.
        sensors: the inertial channels' names, if the files had any. Arrays must come in this order.
        sensor_units: their units, or "" where the files stated none. A file that states others is converted.
        rank_bodies: whether an array's bodies are searched for the actors, as tracks are. Benchmarks list them first.
        full_confidence: 100 where the files give confidence in percent.
        shallow_depth: whether z is known to be depth although it looks like a score.
    """

    layout: Layout | None = None
    channels: str = "xyz"
    persons: int = 1
    min_confidence: float = 0.1
    image_size: tuple[int, ...] | None = None
    y_down: bool = False
    rescale: bool = False
    inertial_channels: int = 0
    inertial_rate: float = 50.0
    sensors: tuple[str, ...] = ()
    sensor_units: tuple[str, ...] = field(default=(), kw_only=True)
    rank_bodies: bool = False
    full_confidence: float = 1.0
    shallow_depth: bool = False
    frame_rate: float | None = None
    inertial_clock: bool = False

    @property
    def body(self) -> Layout:
        """`layout`, for code that is only given formats with skeletons."""
        assert self.layout
        return self.layout

    @property
    def axes(self) -> int:
        return len(self.channels.removesuffix("c"))

    @property
    def confidence_threshold(self) -> float:
        """`min_confidence` in the files' own unit."""
        return self.min_confidence * self.full_confidence

    def to_dict(self) -> dict[str, Any]:
        """Fit for JSON."""
        return vars(self) | {"layout": self.layout and self.layout.to_dict()}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "ClipFormat":
        return cls(**{**fields, "layout": fields.get("layout") and Layout.from_dict(fields["layout"])})
