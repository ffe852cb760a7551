"""Putting a skeleton that has a clock on the run's frame rate."""

from typing import NamedTuple

import numpy as np

from fastfusion.data.cleaning.steps import Draft, Step
from fastfusion.data.core.limits import check_shape
from fastfusion.data.core.recording import LONGEST_STEP, Recording, are_gaps
from fastfusion.errors import InputError

SAME_RATE = 0.05  # so that 29.97 frames a second pass for 30
_FEWEST_TICKS = 10  # of a coarse clock, for it to tell the rate


class Clock(NamedTuple):
    """Each frame's time, and the frames a second outside gaps."""

    times: np.ndarray
    rate: float


def clock_of(recording: Recording) -> Clock | None:
    """None if the recording has no times, or they are too few to tell a rate."""
    if (times := recording.times) is None:
        return None
    steps = np.diff(times)
    if (steps < 0).any():
        raise InputError(f"{recording.origin}: its time runs backwards after {times[(steps < 0).argmax()]:.12g} s")
    if 10 * np.count_nonzero(steps) < 9 * len(steps):  # it ticks more rarely than frames come, as in whole seconds
        ticks = np.flatnonzero(steps) + 1
        if len(ticks) < _FEWEST_TICKS:
            return None
        steps = np.diff(times[ticks[[0, -1]]]) / (ticks[-1] - ticks[0])
        times = times[ticks[0]] + (np.arange(len(times)) - ticks[0]) * steps
    if not steps.size:
        return None
    # The mean undoes the rounding of the times, which the median keeps.
    return Clock(times, float(f"{1 / steps[~are_gaps(steps)].mean():.4g}"))


class KeepTime(Step):
    def describe(self) -> str:
        return (
            f"Record {self.format.frame_rate:g} frames a second. If the frames' times are uneven, or their rate is "
            f"more than {SAME_RATE:.0%} off, interpolate the joints linearly to that rate, and hold the last pose "
            "for as long as its frame lasted."
        )

    def apply(self, draft: Draft) -> None:
        values, rate, clock = draft.values, self.format.frame_rate, clock_of(draft.recording)
        if not (rate and clock):
            return
        times = clock.times[: values.shape[1]]
        if abs(clock.rate / rate - 1) <= SAME_RATE and (np.diff(times) * rate <= LONGEST_STEP).all():
            return
        # The last frame lasts as long as any other, which at a slow rate is several of the run's frames.
        count = int((times[-1] - times[0] + max(1 / clock.rate, 1 / rate)) * rate + 0.1)
        check_shape(draft.recording.origin, (len(values), count, *values.shape[2:]))
        rows = np.interp(np.arange(count) / rate, times - times[0], np.arange(len(times)))
        before, after = values[:, np.floor(rows).astype(int)], values[:, np.ceil(rows).astype(int)]
        share = (rows % 1).astype(np.float32)[:, None, None]
        # A person who comes or goes is zero on one side, and must not glide to the origin.
        stays = before.any((2, 3), keepdims=True) & after.any((2, 3), keepdims=True)
        draft.values = before + np.where(stays, share, share.round()) * (after - before)
