"""Cutting a labelled span out of a long recording, in all of its modalities."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from fastfusion.data.recording import RawClip, Recording
from fastfusion.errors import InputError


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
            raise InputError(
                f"{self.origin}: a start and an end need a skeleton or an inertial file to count frames in"
            )
        first, last = self._frames(main)
        shares = first / main.frames, last / main.frames

        def cut(recording: Recording | None) -> Recording | None:
            if recording is None or recording is main:
                return recording and recording.cut(first, last)
            if self.unit == "seconds" and recording.times is not None:
                return recording.cut(*self._frames(recording))
            start = min(round(shares[0] * recording.frames), recording.frames - 1)
            return recording.cut(start, max(round(shares[1] * recording.frames), start + 1))

        video = clip.rgb and dataclasses.replace(clip.rgb, start=shares[0], end=shares[1])
        return RawClip(cut(clip.skeleton), cut(clip.inertial), video)

    def _frames(self, recording: Recording) -> tuple[int, int]:
        where = f"{self.origin}: {recording.origin}"
        times, numbers = recording.times, recording.frame_numbers
        if self.unit == "seconds":
            if times is None:
                raise InputError(f"{where} has no time column, so start and end must be whole frame numbers")
            positions = times
        else:
            if not self.unit and times is not None and 0 < self.last_end <= times[-1] + 1:
                raise InputError(
                    f"{where}: start and end could be frames or seconds. "
                    "Name the columns start_frame and end_frame, or start_time and end_time"
                )
            if recording.rows_uncertain:
                raise InputError(f"{where} has empty rows, which may or may not count as frames; add a frame column")
            positions = np.arange(recording.frames) if numbers is None else numbers
        step = positions[-1] - positions[-2] if len(positions) > 1 else 0
        first, last = np.searchsorted(positions, [self.start - 1e-6, self.end - 1e-6])
        # People round an end up, so one frame or second too many is accepted.
        if first == last or self.end > positions[-1] + step + 1:
            raise InputError(
                f"{where} runs from {positions[0]:g} to {positions[-1]:g} {self.unit or 'frames'}, "
                f"so it does not hold the span from {self.start:g} to {self.end:g}"
            )
        return int(first), int(last)
