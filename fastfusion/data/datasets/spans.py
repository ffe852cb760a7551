"""Cutting a labelled span out of a long recording, in all of its modalities."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from fastfusion.data.core.recording import RawClip, Recording
from fastfusion.errors import InputError

_LATEST_START = 1000  # seconds; a clock that starts later counts from long before the recording
_ROUNDING = 1e-4


@dataclass(frozen=True)
class Span:
    """From `start` up to, but not including, `end`.

    Attributes:
        unit: "frames", "seconds", or "" if the manifest does not say.
        last_end: the latest end of any span in the same recording.
    """

    origin: str
    start: float
    end: float
    unit: str
    last_end: float = math.inf

    @staticmethod
    def of_one_recording(spans: list["Span | None"]) -> list["Span | None"]:
        """Settles together what no span can alone: one fraction shows that all are in seconds."""
        bounds = [bound for span in spans if span for bound in (span.start, span.end)]
        unit = "seconds" if any(bound % 1 for bound in bounds) else ""
        return [span and dataclasses.replace(span, unit=span.unit or unit, last_end=max(bounds)) for span in spans]

    def cut(self, clip: RawClip) -> RawClip:
        """Cuts the first modality by the span, and the others at the same times or the same shares of their length."""
        main = clip.skeleton or clip.inertial
        if main is None:
            raise InputError(f"{self.origin}: a start and an end need a skeleton or an inertial file to count in")
        positions = self._positions(main)
        first, last = self._find(main, positions, self.start, self.end, self.unit or "frames")
        # A pose estimator writes no rows until it sees someone, but the video and the sensors were running.
        step = _step(positions)
        unseen = positions[0] / step if step and 0 < positions[0] < positions[-1] - positions[0] else 0
        shares = (unseen + first) / (unseen + main.frames), (unseen + last) / (unseen + main.frames)

        sensors = clip.inertial
        if sensors is None or sensors is main:
            sensors = sensors and sensors.cut(first, last)
        elif main.times is not None and sensors.times is not None:
            one_clock = main.times[0] <= sensors.times[-1] and sensors.times[0] <= main.times[-1]
            times = sensors.times if one_clock else sensors.times - sensors.times[0] + clock_zero(main.times)
            end = main.times[last] if last < main.frames else main.times[-1] + _step(main.times)
            sensors = sensors.cut(*self._find(sensors, times, main.times[first], end, "seconds"))
        else:
            start = min(round(shares[0] * sensors.frames), sensors.frames - 1)
            sensors = sensors.cut(start, max(round(shares[1] * sensors.frames), start + 1))
        video = clip.rgb and dataclasses.replace(clip.rgb, start=float(shares[0]), end=float(shares[1]))
        return RawClip(clip.skeleton and clip.skeleton.cut(first, last), sensors, video)

    def _positions(self, recording: Recording) -> np.ndarray:
        """Where each frame lies, in the span's unit."""
        where, times = f"{self.origin}: {recording.origin}", recording.times
        if times is not None and self.last_end <= clock_zero(times):
            times = times - times[0]
        if self.unit == "seconds":
            if times is None:
                raise InputError(f"{where} has no time column, so start and end must be whole frame numbers")
            return times
        if not self.unit and times is not None and times[0] < self.last_end <= times[-1] + 1:
            raise InputError(
                f"{where}: start and end could be frames or seconds. "
                "Name the columns start_frame and end_frame, or start_time and end_time"
            )
        if recording.rows_uncertain:
            raise InputError(f"{where} has empty rows, which may or may not count as frames; add a frame column")
        return np.arange(recording.frames) if recording.frame_numbers is None else recording.frame_numbers

    def _find(
        self, recording: Recording, positions: np.ndarray, start: float, end: float, unit: str
    ) -> tuple[int, int]:
        first, last = np.searchsorted(positions, [start - _ROUNDING, end - _ROUNDING])
        # People round an end up, so one frame or second too many is accepted.
        if first >= last or end > positions[-1] + _step(positions) + 1:
            raise InputError(
                f"{self.origin}: {recording.origin} runs from {positions[0]:.12g} to {positions[-1]:.12g} {unit}, "
                f"so it does not hold the span from {start:.12g} to {end:.12g}"
            )
        return int(first), int(last)


def _step(positions: np.ndarray) -> float:
    return float(positions[-1] - positions[0]) / max(len(positions) - 1, 1)


def clock_zero(times: np.ndarray) -> float:
    """What a clock read when its recording began."""
    return float(times[0]) if times[0] > _LATEST_START else 0.0
