"""Sensor signals from one file or several, set side by side and resampled by their clocks."""

from dataclasses import dataclass

import numpy as np

from fastfusion.data.core.limits import check_shape
from fastfusion.data.core.recording import Recording, as_float32
from fastfusion.errors import InputError

_SHORTEST_PAUSE = 0.25  # seconds


@dataclass(frozen=True)
class Signal:
    """`values` [samples, channels] at `times` in seconds, if known. `names` are the channels'."""

    origin: str
    values: np.ndarray
    times: np.ndarray | None = None
    rows_uncertain: bool = False
    names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.values.ndim != 2 or not self.values.size:
            raise InputError(f"{self.origin}: inertial data is [samples, channels], not {list(self.values.shape)}")


def combine(signals: list[Signal], rate: float = 50.0) -> Recording:
    """Sets signals side by side: on one grid of `rate` Hz over the time that they share, or else row by row."""
    origin = " and ".join(dict.fromkeys(signal.origin for signal in signals))
    names = sum((signal.names for signal in signals), ())
    if len(set(names)) != sum(signal.values.shape[1] for signal in signals):
        names = ()
    if any(signal.times is None for signal in signals):
        if len({(len(signal.values), signal.times is None) for signal in signals}) > 1:
            raise InputError(f"{origin}: sensor files need a time column each, or none and the same number of rows")
        values = as_float32(origin, np.hstack([signal.values for signal in signals])[None, :, None])
        return Recording(origin, values, rows_uncertain=signals[0].rows_uncertain, sensors=names)
    clocks = [np.sort(signal.times) for signal in signals if signal.times is not None]
    start, end = max(clock[0] for clock in clocks), min(clock[-1] for clock in clocks)
    if end < start or 2 * (end - start) < min(clock[-1] - clock[0] for clock in clocks):
        raise InputError(f"{origin}: the files share less than half of their time; do they use one clock?")
    count = int(min((end - start) * rate + 1e-3, 1e15)) + 1
    check_shape(origin, (1, count, 1, sum(signal.values.shape[1] for signal in signals)))
    grid = np.arange(count) / rate
    values = as_float32(origin, np.hstack([_resample(signal, start, grid, rate) for signal in signals])[None, :, None])
    rows = np.interp(grid, clocks[0] - start, np.arange(len(clocks[0])))
    whole = Recording(signals[0].origin, signals[0].values[None, :, None])
    return Recording(origin, values, times=grid + start, whole=whole, frame_numbers=np.round(rows, 3), sensors=names)


def _resample(signal: Signal, start: float, grid: np.ndarray, rate: float) -> np.ndarray:
    from scipy.ndimage import uniform_filter1d

    assert signal.times is not None
    channels = []
    for channel, values in enumerate(signal.values.T, 1):
        # Loggers that put all sensors in one file leave the other sensors' cells empty.
        known = np.isfinite(values)
        times, moment = np.unique(np.round(signal.times[known] - start, 6), return_inverse=True)
        if not len(times):
            raise InputError(f"{signal.origin}: sensor channel {channel} has no values")
        if 4 * len(times) < len(moment):
            raise InputError(f"{signal.origin}: most rows repeat a time, so the clock is too coarse to resample by")
        means = np.bincount(moment, values[known]) / np.bincount(moment)
        # Averaging first keeps vibration above half the new rate from folding into the signal.
        steps = np.diff(times, append=times[-1])
        usual_step = float(np.median(steps[:-1])) if len(times) > 1 else 1.0
        width = 1 + 2 * min(int(0.5 / (usual_step * rate) + 1e-6), len(times))
        channels.append(np.interp(grid, times, uniform_filter1d(means, width, mode="nearest")))
        # Samples within a pause are missing, so that they are counted.
        before = np.maximum(np.searchsorted(times, grid + 1e-6) - 1, 0)
        paused = steps[before] > max(10 * usual_step, _SHORTEST_PAUSE)
        channels[-1][paused & (grid - times[before] > 0.5 / rate)] = np.nan
    return np.stack(channels, 1)
