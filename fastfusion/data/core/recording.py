"""What one file holds, before any cleaning."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastfusion.data.core.limits import MAX_PERSONS, check_shape
from fastfusion.data.core.sources import Video
from fastfusion.errors import InputError
from fastfusion.layouts import Layout

LONGEST_STEP = 1.75  # usual steps; a camera's jitter stays below, and a dropped frame does not


class NoBodyError(InputError):
    """Nobody is seen in any frame of a clip."""


@dataclass(frozen=True, eq=False)
class Recording:
    """
    Attributes:
        origin: the file, for messages.
        values: float32 [P,T,V,C]. Inertial data is [1,T,1,C].
        channels: what the channels are, where the file says.
        times: the file's own clock in seconds [T], if it has one.
        frame_numbers: the file's own numbers for its frames [T], where they are not 0, 1, 2...
        tracks: [P,T], for files in which a body's place changes between frames: which track each pose belongs to.
        rows_uncertain: whether the file has empty rows that may or may not have been counted as frames.
        sensors: the names of inertial channels, where the files say.
        whole: the recording that this one was cut or resampled from, if any.
        sensor_units: their units, or "" for one that the files do not state.
        unit: of the coordinates, "m", "cm" or "mm", where the file says.
        layout: the one whose joints the file names, if any.
        joint_names: what the file calls its joints, if anything.
        subject: who performs, where the file says.
        offset: its first frame's place in the recording that it was cut from.
    """

    origin: str
    values: np.ndarray
    channels: str | None = None
    times: np.ndarray | None = None
    frame_numbers: np.ndarray | None = None
    tracks: np.ndarray | None = None
    rows_uncertain: bool = False
    sensors: tuple[str, ...] = ()
    sensor_units: tuple[str, ...] = ()
    unit: str | None = None
    layout: Layout | None = None
    joint_names: tuple[str, ...] = ()
    whole: Self | None = None
    subject: str = ""
    offset: int = 0

    @property
    def frames(self) -> int:
        return self.values.shape[1]

    def cut(self, start: int, end: int) -> "Recording":
        values, tracks = self.values[:, start:end], None if self.tracks is None else self.tracks[:, start:end]
        times = None if self.times is None else self.times[start:end]
        return dataclasses.replace(
            self, values=values, tracks=tracks, times=times, frame_numbers=None, whole=self.whole or self, offset=start
        )

    def with_channels(self, wanted: str) -> "Recording":
        """Keeps these channels. Three channels that the file does not name are taken to be the ones wanted."""
        if self.channels == wanted:
            return self
        count = self.values.shape[-1]
        held = self.channels or {2: "xy", 3: wanted if len(wanted) == 3 else "xy?", 4: "xyzc"}[count]
        if not set(wanted) <= set(held):
            raise InputError(f"{self.origin}: has the channels {self.channels or count}, but {wanted} are needed")
        values = self.values if held == wanted else self.values[..., [held.index(name) for name in wanted]]
        return dataclasses.replace(self, values=values, channels=wanted)


@dataclass(frozen=True)
class RawClip:
    skeleton: Recording | None = None
    inertial: Recording | None = None
    rgb: Video | None = None


def are_gaps(steps: np.ndarray) -> np.ndarray:
    """Which steps of a clock skip a frame."""
    return np.asarray(steps > LONGEST_STEP * np.median(steps))


def as_float32(origin: str, array: np.ndarray) -> np.ndarray:
    """Checks and converts an array [P,T,V,C]."""
    if array.dtype.kind not in "fiu":
        raise InputError(f"{origin}: holds {array.dtype} values, not real numbers")
    check_shape(origin, array.shape)
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array, np.float32)


def skeleton_recording(origin: str, array: np.ndarray, channels: str | None = None) -> Recording:
    if array.ndim not in (3, 4) or not 2 <= array.shape[-1] <= 4:
        raise InputError(
            f"{origin}: a skeleton is [frames, joints, 2-4 channels], perhaps for each person, not {list(array.shape)}"
        )
    return Recording(origin, as_float32(origin, array if array.ndim == 4 else array[None]), channels)


def user_array(origin: str, array: np.ndarray) -> Recording:
    """A skeleton whose axes might be in another order than the one asked for."""
    if array.ndim == 4 and 0 < array.shape[1] <= MAX_PERSONS < array.shape[0]:
        raise InputError(
            f"{origin}: {list(array.shape)} looks like [frames, persons, ...]; persons must come first: swapaxes(0, 1)"
        )
    return skeleton_recording(origin, array)
