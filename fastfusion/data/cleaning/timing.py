"""Putting a skeleton that has a clock on the run's frame rate."""

import numpy as np

from fastfusion.data.cleaning.steps import Draft, Step
from fastfusion.data.core.limits import check_shape
from fastfusion.errors import InputError

_SAME_RATE = 0.05  # so that 29.97 frames a second pass for 30
_GAP = 1.75  # usual steps; a camera's jitter stays below, and a dropped frame does not
_SPARSEST = 20  # frames spanned for each that the file has


def rate_of(times: np.ndarray | None) -> float | None:
    """The frames a second of a clock, its gaps aside. None if there is no clock, or it does not advance."""
    steps = np.diff([] if times is None else times)
    if not (steps := steps[steps > 0]).size:
        return None
    # The mean undoes the rounding of the times, which the median keeps.
    return float(f"{1 / steps[steps < _GAP * np.median(steps)].mean():.4g}")


class KeepTime(Step):
    def describe(self) -> str:
        return (
            f"Record {self.format.frame_rate:g} frames a second. If the frames' times have gaps, or their rate is more "
            f"than {_SAME_RATE:.0%} off, interpolate the joints linearly to that rate."
        )

    def apply(self, draft: Draft) -> None:
        origin, values, rate = draft.recording.origin, draft.values, self.format.frame_rate
        times = None if draft.recording.times is None else draft.recording.times[: values.shape[1]]
        if times is None or rate is None or not (own_rate := rate_of(times)):
            return
        steps = np.diff(times) * own_rate
        if (steps < 0).any():
            raise InputError(f"{origin}: its time runs backwards after {times[(steps < 0).argmax()]:.12g} s")
        skipped = int(np.round(steps[steps >= _GAP] - 1).sum())
        if not skipped and abs(own_rate / rate - 1) <= _SAME_RATE:
            return
        if skipped > _SPARSEST * len(times):
            raise InputError(f"{origin}: most of its time has no frames; is there a pause, or a stale timestamp?")
        count = int((times[-1] - times[0]) * rate + 0.1) + 1
        check_shape(origin, (len(values), count, *values.shape[2:]))
        rows = np.interp(np.arange(count) / rate, times - times[0], np.arange(len(times)))
        before, after = values[:, np.floor(rows).astype(int)], values[:, np.ceil(rows).astype(int)]
        share = (rows % 1).astype(np.float32)[:, None, None]
        # A person who comes or goes is zero on one side, and must not glide to the origin.
        stays = before.any((2, 3), keepdims=True) & after.any((2, 3), keepdims=True)
        draft.values = before + np.where(stays, share, share.round()) * (after - before)
        draft.anomalies["empty_frames"] += skipped
