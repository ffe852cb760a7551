"""Sensor signals from one file or several, set side by side and resampled by their clocks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastfusion.data.core.anatomy import FEWEST_JOINTS
from fastfusion.data.core.limits import check_shape
from fastfusion.data.core.recording import Recording, as_float32
from fastfusion.data.formats.names import column_range
from fastfusion.errors import InputError

_SHORTEST_PAUSE = 0.25  # seconds


@dataclass(frozen=True)
class Signal:
    """`values` [samples, channels] at `times` in seconds, if known. `names` and `units` are the channels'."""

    origin: str
    values: np.ndarray
    times: np.ndarray | None = None
    rows_uncertain: bool = False
    names: tuple[str, ...] = ()
    units: tuple[str, ...] = ()
    subject: str = ""

    def __post_init__(self) -> None:
        if self.values.ndim != 2 or not self.values.size:
            raise InputError(f"{self.origin}: inertial data is [samples, channels], not {list(self.values.shape)}")

    @classmethod
    def of_array(cls, origin: str, values: np.ndarray, sensor_columns: Sequence[str]) -> "Signal":
        """With the columns that are chosen by number, unless it has no more than that many.

        The sensors of [samples, sensors, axes] are set side by side, if they are too few to be a body's joints.
        """
        if values.ndim == 3 and max(values.shape[1:]) < min(FEWEST_JOINTS, len(values)):
            values = values.reshape(len(values), -1)
        whole, spans = cls(origin, values), list(map(column_range, sensor_columns))
        chosen = list(dict.fromkeys(column for span in spans for column in span or ()))
        if not (spans and all(spans)) or values.shape[1] <= len(chosen):
            return whole
        if min(chosen) < 0 or max(chosen) >= values.shape[1]:
            raise InputError(f"{origin}: has the columns 1 to {values.shape[1]}, but data.sensor_columns names others")
        return cls(origin, values[:, chosen])


def combine(signals: list[Signal], rate: float = 50.0) -> Recording:
    """Sets signals side by side: on one grid of `rate` Hz over the time that they share, or else row by row."""
    origin = " and ".join(dict.fromkeys(signal.origin for signal in signals))
    names, width = (
        _distinct([name for signal in signals for name in signal.names]),
        sum(s.values.shape[1] for s in signals),
    )
    units = tuple(unit for signal in signals for unit in signal.units or [""] * signal.values.shape[1])
    channels: dict[str, Any] = {"sensors": names * (len(names) == width), "sensor_units": units * any(units)}
    channels["subject"] = signals[0].subject
    if any(signal.times is None for signal in signals):
        if len({(len(signal.values), signal.times is None) for signal in signals}) > 1:
            raise InputError(f"{origin}: sensor files need a time column each, or none and the same number of rows")
        values = as_float32(origin, np.hstack([signal.values for signal in signals])[None, :, None])
        return Recording(origin, values, rows_uncertain=signals[0].rows_uncertain, **channels)
    clocks = [np.sort(signal.times) for signal in signals if signal.times is not None]
    start, end = max(clock[0] for clock in clocks), min(clock[-1] for clock in clocks)
    if end < start or 2 * (end - start) < min(clock[-1] - clock[0] for clock in clocks):
        raise InputError(f"{origin}: the files share less than half of their time; do they use one clock?")
    count = int(min((end - start) * rate + 1e-3, 1e15)) + 1
    check_shape(origin, (1, count, 1, width))
    grid = np.arange(count) / rate
    values = as_float32(origin, np.hstack([_resample(signal, start, grid, rate) for signal in signals])[None, :, None])
    rows = np.interp(grid, clocks[0] - start, np.arange(len(clocks[0])))
    whole = Recording(signals[0].origin, signals[0].values[None, :, None])
    return Recording(origin, values, times=grid + start, whole=whole, frame_numbers=np.round(rows, 3), **channels)


def _distinct(names: list[str]) -> tuple[str, ...]:
    """Two accelerometers' channels become "1 acc x" and "2 acc x"."""
    if len(set(names)) == len(names):
        return tuple(names)
    counts, seen = Counter(names), Counter[str]()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(f"{seen[name]} {name}" if counts[name] > 1 else name)
    return tuple(numbered)


def _resample(signal: Signal, start: float, grid: np.ndarray, rate: float) -> np.ndarray:
    assert signal.times is not None
    times, known = signal.times - start, np.isfinite(signal.values)
    if known.all():
        return _on_grid(signal.origin, times, signal.values, grid, rate)
    for channel in np.flatnonzero(~known.any(0))[:1]:
        raise InputError(f"{signal.origin}: sensor channel {channel + 1} has no values")
    # Loggers that put all sensors in one file leave the other sensors' cells empty.
    each = [(times[rows], signal.values[rows, channel, None]) for channel, rows in enumerate(known.T)]
    return np.hstack([_on_grid(signal.origin, *channel, grid, rate) for channel in each])


def _on_grid(origin: str, times: np.ndarray, values: np.ndarray, grid: np.ndarray, rate: float) -> np.ndarray:
    times, moment, counts = np.unique(np.round(times, 6), return_inverse=True, return_counts=True)
    if 4 * len(times) < len(moment):
        raise InputError(f"{origin}: most rows repeat a time, so the clock is too coarse to resample by")
    means = np.stack([np.bincount(moment, channel) / counts for channel in values.T])
    # Averaging first keeps vibration above half the new rate from folding into the signal.
    steps = np.diff(times, append=times[-1])
    usual_step = float(np.median(steps[:-1])) if len(times) > 1 else 1.0
    width = 1 + 2 * min(int(0.5 / (usual_step * rate) + 1e-6), len(times))
    samples = np.stack([np.interp(grid, times, mean) for mean in _running_mean(means, width)], 1)
    # Samples within a pause are missing, so that they are counted.
    before = np.maximum(np.searchsorted(times, grid + 1e-6) - 1, 0)
    paused = steps[before] > max(10 * usual_step, _SHORTEST_PAUSE)
    samples[paused & (grid - times[before] > 0.5 / rate)] = np.nan
    return samples


def _running_mean(rows: np.ndarray, width: int) -> np.ndarray:
    """SciPy's `uniform_filter1d` with the mode "nearest", to the bit. An exported predictor has no SciPy."""
    padded = np.pad(rows, ((0, 0), (width // 2, width // 2)), "edge")
    return np.cumsum(np.c_[padded[:, :width], padded[:, width:] - padded[:, :-width]], 1)[:, width - 1 :] / width
