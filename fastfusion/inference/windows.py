"""Where a sliding window lies in time, and what each modality of a recording holds there."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastfusion.data import Recording, Signal, Video
from fastfusion.data.cleaning.timing import rate_of
from fastfusion.data.core.limits import MAX_FRAMES
from fastfusion.data.datasets.spans import clock_zero
from fastfusion.data.formats.signals import combine
from fastfusion.errors import InputError

_LONGEST_FRAME = 4  # usual steps; a camera may slow down this much, and what is longer is a gap
_ROUNDING = 0.25  # of a step, by which a file's times may be off


class Length(NamedTuple):
    """A window or a stride."""

    value: float
    in_seconds: bool

    @staticmethod
    def parse(name: str, given: int | str) -> "Length":
        text = str(given).strip()
        try:
            length = Length(float(text.removesuffix("s")), text.endswith("s"))
            if 0 < length.value < MAX_FRAMES and (length.in_seconds or length.value.is_integer()):
                return length
        except ValueError:
            pass
        raise InputError(f"{name} must be seconds, such as 1.5s, or frames from 1 to {MAX_FRAMES:,}, not {given}")

    def frames(self, rate: float) -> float:
        return self.value * rate if self.in_seconds else self.value


@dataclass(frozen=True)
class Timeline:
    """A recording's modalities, set against the time of the `main` one.

    A position counts that modality's usual frames from its first, so it is a frame's number unless there are gaps.
    """

    tracks: Mapping[str, Recording | Video]
    main: str
    rate: float
    positions: np.ndarray
    clock: np.ndarray | None

    @staticmethod
    def of(tracks: Mapping[str, Any], main: str, fps: float) -> "Timeline":
        """`fps` is the rate of a recording that has no clock."""
        recording = tracks[main]
        if not (rate := rate_of(recording.times)):
            return Timeline(tracks, main, fps, np.arange(recording.frames), None)
        positions = (recording.times - recording.times[0]) * rate
        if (np.diff(positions) < 0).any() or positions[-1] > MAX_FRAMES:
            raise InputError(f"{recording.origin}: its time runs backwards or leaps; is there a stale timestamp?")
        return Timeline(tracks, main, rate, positions, recording.times)

    @property
    def length(self) -> float:
        return float(self.positions[-1] + 1)

    def seconds(self, position: float) -> float:
        if self.clock is None:
            return position / self.rate
        return round(float(self.clock[0]) - clock_zero(self.clock) + position / self.rate, 3)

    def windows(self, window: float, stride: float) -> Iterator[tuple[float, float]]:
        """The last one ends with the recording."""
        last = max(self.length - window, 0)
        for number in range(math.ceil((last - _ROUNDING) / stride)):
            yield number * stride, number * stride + window
        yield last, self.length

    def cut(self, start: float, end: float) -> dict[str, Any]:
        """The modalities that were recorded for most of this time. A label would else claim more than was seen."""
        parts = {modality: self._cut(modality, track, start, end) for modality, track in self.tracks.items()}
        return {modality: part for modality, part in parts.items() if part is not None}

    def _cut(self, modality: str, track: Recording | Video, start: float, end: float) -> Recording | Video | None:
        if isinstance(track, Video):
            return replace(track, start=start / self.length, end=end / self.length)
        if modality == self.main:
            first, last = np.searchsorted(self.positions, [start - _ROUNDING, end - _ROUNDING])
            steps = np.diff(self.positions[first:last], append=end)
            shares = np.where(steps > _LONGEST_FRAME, 1, steps) / (end - start)
        else:
            first, last = self._rows(track, start, end)
            shares = np.full(last - first, 1 / max(last - first, 1))
        part = track.cut(first, last)
        return part if last > first and shares @ _seen(modality, part.values) > 0.5 - 1e-9 else None

    def _rows(self, track: Recording, start: float, end: float) -> tuple[int, int]:
        """By the clocks if both have one, and otherwise by the share of the recording's length."""
        if self.clock is None or track.times is None:
            first, last = start * track.frames / self.length, end * track.frames / self.length
            return math.floor(first), min(math.ceil(last), track.frames)
        one_clock = self.clock[0] <= track.times[-1] and track.times[0] <= self.clock[-1]
        origin = self.clock[0] if one_clock else track.times[0]
        first, last = np.searchsorted(track.times, origin + np.array([start, end]) / self.rate - 1e-6)
        return first, last


def at_rate(modality: str, recording: Recording, rate: float, training_rate: float) -> Recording:
    """A recording that has no clock, but `rate` frames a second, as a file with a clock would be read."""
    times = np.arange(recording.frames) / rate
    if modality == "skeleton":
        return replace(recording, times=times)
    resampled = combine([Signal(recording.origin, recording.values[0, :, 0], times)], training_rate)
    return replace(recording, values=resampled.values)


def _seen(modality: str, values: np.ndarray) -> np.ndarray:
    """For each frame of [P,T,V,C], whether it shows anybody, or the share of the sensor channels that have a value."""
    if modality == "skeleton":
        return (np.abs(values) > 0).any((0, 2, 3))
    known = np.isfinite(values[0, :, 0])
    return known.mean(1) * known.any(0).all()
