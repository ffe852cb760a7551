"""Where a sliding window lies in time, and what each modality of a recording holds there."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastfusion.data import ClipFormat, Recording, Signal
from fastfusion.data.cleaning.timing import clock_of
from fastfusion.data.core.limits import MAX_FRAMES
from fastfusion.data.datasets.spans import clock_zero
from fastfusion.data.formats.signals import combine
from fastfusion.errors import InputError

TIMED = ("skeleton", "inertial")  # the first that a run reads sets the time
USUAL_FPS = 30.0
_LONGEST_FRAME = 4  # usual steps; a camera may slow down this much, and what is longer is a gap
_ROUNDING = 0.25  # of a step, by which a file's times may be off

Tick = dict[str, np.ndarray]
"""A live frame of the main modality, with the samples of a sensor that arrived since the previous one."""


@dataclass(frozen=True)
class Span:
    """Seconds on the file's clock, or else from the first frame. Where `label` is None, `reason` says why."""

    start: float
    end: float
    label: str | None
    confidence: float
    reason: str | None = None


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

    tracks: Mapping[str, Any]  # a Recording or a Video each
    main: str
    rate: float
    positions: np.ndarray
    clock: np.ndarray | None

    @staticmethod
    def of(tracks: Mapping[str, Any], main: str, fps: float) -> "Timeline":
        """`fps` is the rate of a recording that has no clock."""
        recording = tracks[main]
        if not (clock := clock_of(recording)):
            # Floats, or else each search for a window's bounds would convert them all.
            return Timeline(tracks, main, fps, np.arange(recording.frames, dtype=np.float64), None)
        positions = (clock.times - clock.times[0]) * clock.rate
        if positions[-1] > MAX_FRAMES:
            raise InputError(f"{recording.origin}: its time spans over {MAX_FRAMES:,} frames; is a timestamp stale?")
        return Timeline(tracks, main, clock.rate, positions, clock.times)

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
        parts: dict[str, Any] = {}
        first, last = np.searchsorted(self.positions, [start - _ROUNDING, end - _ROUNDING])
        if (main := self.tracks.get(self.main)) and last > first:
            # Without `whole`, since cleaning would go over all of that again for each batch of windows.
            part = replace(main.cut(first, last), whole=None)
            steps = np.diff(self.positions[first:last], append=end)
            if np.where(steps > _LONGEST_FRAME, 1, steps) @ _seen(self.main, part.values) >= (end - start) / 2:
                parts[self.main] = part
                # The model aligns by relative time, so the others must leave out a gap at either end too.
                start, end = self.positions[first], self.positions[last - 1] + 1
        for modality, track in self.tracks.items():
            if not isinstance(track, Recording):  # a Video
                parts[modality] = replace(track, start=start / self.length, end=end / self.length)
            elif modality != self.main:
                first, last, expected = self._rows(track, start, end)
                part = replace(track.cut(first, last), times=None, whole=None)
                if last > first and _seen(modality, part.values).sum() >= max(expected, last - first) / 2:
                    parts[modality] = part
        return parts

    def _rows(self, sensor: Recording, start: float, end: float) -> tuple[int, int, float]:
        """A sensor's first and last row in this time, and how many it should have.

        They are found by the clocks if both have one, and otherwise by the share of the recording's length.
        """
        if self.clock is None or sensor.times is None or sensor.frames < 2:
            first, last = start * sensor.frames / self.length, end * sensor.frames / self.length
            return math.floor(first), min(math.ceil(last), sensor.frames), last - first
        one_clock = self.clock[0] <= sensor.times[-1] and sensor.times[0] <= self.clock[-1]
        bounds = (self.clock[0] if one_clock else sensor.times[0]) + np.array([start, end]) / self.rate
        first, last = np.searchsorted(sensor.times, bounds - 1e-6)
        return first, last, (bounds[1] - bounds[0]) * (sensor.frames - 1) / (sensor.times[-1] - sensor.times[0])


class Rates(NamedTuple):
    """The frames a second of a run's `main` modality.

    Attributes:
        known: that of the training data, if the run knows it.
        fps: that of a recording without a clock.
    """

    main: str
    known: float | None
    fps: float

    @staticmethod
    def of(form: ClipFormat, main: str, fps: float | None) -> "Rates":
        if main == "skeleton":
            return Rates(main, form.frame_rate, fps or form.frame_rate or USUAL_FPS)
        return Rates(main, form.inertial_rate if form.inertial_clock else None, fps or form.inertial_rate)

    @property
    def training(self) -> float:
        return self.known or self.fps

    def of_training(self, timeline: Timeline) -> float:
        """A sensor file with a clock has been read at the run's rate."""
        return timeline.rate if self.main == "inertial" and timeline.clock is not None else self.training

    def pace(self, timeline: Timeline) -> float:
        """The recording's frames for each frame of the training data."""
        return timeline.rate / self.of_training(timeline)

    def as_in_training(self, timeline: Timeline, clip: dict[str, Any]) -> dict[str, Any]:
        """A window that cleaning brings to the training rate."""
        if self.main in clip and timeline.clock is None and self.fps != self.training:
            return clip | {self.main: at_rate(self.main, clip[self.main], self.fps, self.training)}
        return clip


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


def join(ticks: Sequence[Tick], rates: Rates) -> Timeline:
    tracks = {m: _joined([tick.get(m) for tick in ticks], m, rates.main) for m in TIMED}
    return Timeline({m: t for m, t in tracks.items() if t}, rates.main, rates.fps, np.arange(len(ticks)), None)


def _joined(parts: list[np.ndarray | None], modality: str, main: str) -> Recording | None:
    """The live frames of one modality, with NaN where the main one had none."""
    if not (present := [part for part in parts if part is not None]):
        return None
    if modality == "inertial":
        lost = np.full_like(present[0][: int(modality == main)], np.nan)
        values = np.concatenate([lost if part is None else part for part in parts])[None, :, None]
    else:
        values = np.full((max(map(len, present)), len(parts), *present[0].shape[1:]), np.nan, dtype=np.float32)
        for frame, persons in enumerate(parts):
            if persons is not None:
                values[: len(persons), frame] = persons
    return Recording("the live frames", values)
