"""The steps of a timeline, and the window around each. Training, prediction and the live window all cut them here."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastfusion.data import Recording
from fastfusion.inference.windows import Rates, Timeline


@dataclass(frozen=True)
class Grid:
    """In the positions of one recording, of which only those from `first` up to `last` may be seen."""

    window: int
    stride: float
    first: float = 0
    last: float = math.inf

    @staticmethod
    def at_pace(window: int, stride: int, pace: float, first: float = 0, last: float = math.inf) -> "Grid":
        """`pace` is the recording's frames for each frame of the training data."""
        return Grid(max(round(window * pace), 1), stride * pace, first, last)

    @property
    def steps(self) -> int:
        return math.ceil((self.last - self.first) / self.stride)

    def position(self, step: float) -> float:
        """Of the frame nearest to where a step begins."""
        return min(self.first + round(step * self.stride), self.last)

    def around(self, step: float) -> tuple[float, float]:
        """The window of a step, which may reach past either end."""
        start = self.first + math.floor((step + 0.5) * self.stride - self.window / 2 + 0.5)
        return start, start + self.window

    def clip(self, timeline: Timeline, rates: Rates, step: float) -> dict[str, Any]:
        start, end = self.around(step)
        return padded_window(timeline, rates, start, end, self.first, self.last)


def padded_window(
    timeline: Timeline, rates: Rates, start: float, end: float, first: float, last: float
) -> dict[str, Any]:
    """What lies before `first` or after `last` is filled with the frame at that end, so the middle stays in place."""
    inner = max(start, first), min(end, last)
    clip = timeline.cut(*inner)
    if clip and inner != (start, end):
        shares = np.array([inner[0] - start, end - inner[1]]) / (inner[1] - inner[0])
        clip = {modality: _padded(part, shares, timeline.rate) for modality, part in clip.items()}
    return rates.as_in_training(timeline, clip)


def _padded(part: Recording, shares: np.ndarray, rate: float) -> Recording:
    before, after = np.round(shares * part.frames).astype(int)
    wanted = np.arange(-before, part.frames + after)
    rows = wanted.clip(0, part.frames - 1)
    return replace(
        part,
        values=part.values[:, rows],
        tracks=None if part.tracks is None else part.tracks[:, rows],
        times=None if part.times is None else part.times[rows] + (wanted - rows) / rate,
    )
