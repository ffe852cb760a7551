"""The steps from recorded sensor values to a stored clip."""

import re

import numpy as np

from fastfusion.data.cleaning.steps import Draft, Step
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.recording import Recording
from fastfusion.errors import InputError

_STANDARD_SENSOR = re.compile("(acc|gyro|mag) [xyz]")


def inertial_steps(form: ClipFormat) -> list[Step]:
    return [TakeSensors(form), FillSamples(form)]


class TakeSensors(Step):
    """The reader has already resampled a file that has a clock."""

    def describe(self) -> str:
        order = ", ".join(self.format.sensors) or "in the order of the training files"
        return (
            f"Record {self.format.inertial_channels} channels ({order}), in the units of the training files. "
            f"If the samples have times, interpolate them linearly to {self.format.inertial_rate:g} Hz."
        )

    def apply(self, draft: Draft) -> None:
        draft.values = fit_inertial(draft.recording, self.format)[None, :, None]


class FillSamples(Step):
    def describe(self) -> str:
        return "Interpolate samples that are missing or not finite linearly over time, in each channel."

    def apply(self, draft: Draft) -> None:
        origin, samples = draft.recording.origin, draft.values[0, :, 0]
        known = np.isfinite(samples)
        if known.mean() < 0.5:
            raise InputError(f"{origin}: most samples are missing; is there a pause, or a stale timestamp?")
        for channel in np.flatnonzero(~known.all(0)):
            rows = np.flatnonzero(known[:, channel])
            if not len(rows):
                raise InputError(f"{origin}: sensor channel {channel + 1} has no values")
            samples[:, channel] = np.interp(np.arange(len(samples)), rows, samples[rows, channel])
        draft.anomalies["missing_samples"] += int((~known).sum())
        draft.check_magnitude()


def fit_inertial(recording: Recording, clip_format: ClipFormat) -> np.ndarray:
    """A copy [T,C], with named channels in the format's order. Refuses a recording of other sensors."""
    samples, held, wanted = recording.values[0, :, 0], recording.sensors, clip_format.sensors
    if held and set(held) == set(wanted):
        return samples[:, [held.index(name) for name in wanted]]
    if held and wanted and all(_STANDARD_SENSOR.fullmatch(name) for name in held + wanted):
        raise InputError(f"{recording.origin}: has the channels {', '.join(held)}, but {', '.join(wanted)} are needed")
    if (channels := samples.shape[1]) != clip_format.inertial_channels:
        raise InputError(
            f"{recording.origin}: has {channels} sensor channels, but {clip_format.inertial_channels} are needed"
        )
    return samples.copy()
