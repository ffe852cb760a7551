"""Inertial data in tables, from one file or from a file for each sensor, resampled by time where there is one."""

import itertools
import re
from dataclasses import dataclass

import numpy as np

from fastfusion.data.core.limits import check_shape
from fastfusion.data.core.recording import Recording, inertial_recording
from fastfusion.data.formats.tables.columns import Columns, counts_up, numbers_the_rows, seconds, sort_columns
from fastfusion.data.formats.tables.table import Table, words
from fastfusion.errors import InputError

# Separate files are set side by side in this order.
_SENSORS = (
    r"(user|linear|total)?acc(el|eleration|elerometer)?",
    r"gyr(o|oscope)?|angular|rotationrate",
    r"mag(n|netic|netometer)?",
)
SENSOR_WORD = re.compile("|".join(_SENSORS), re.IGNORECASE)
_SENSOR_NAMES = ("acc", "gyro", "mag")
_MOST_SENSORS = 8
_LONGEST_STEP_BACK, _SHORTEST_PAUSE = 0.5, 0.25  # seconds
_INITIALS = {"a": 0, "g": 1, "w": 1, "m": 2}


@dataclass(frozen=True)
class Signal:
    origin: str
    values: np.ndarray
    times: np.ndarray | None = None
    rows_uncertain: bool = False
    names: tuple[str, ...] = ()


def sensor_rank(name: str) -> int:
    """0 for an accelerometer, 1 for a gyroscope, 2 for a magnetometer and 3 for anything else."""
    for word in reversed(words(name)):
        for rank, pattern in enumerate(_SENSORS):
            if re.fullmatch(f"({pattern})[xyz]?", word):
                return rank
    return len(_SENSORS)


def _channel_names(columns: list[str], file_name: str) -> tuple[str, ...]:
    """Names such as "gyro z" where the columns and the file tell that much, else the columns' own words."""
    standard = []
    for column in columns:
        found = words(column)
        axis = next((word for word in reversed(found) if word in ("x", "y", "z")), "".join(found)[-1:])
        initial = _INITIALS.get("".join(found)[:-1], len(_SENSORS))
        rank = min(sensor_rank(column), initial) if found != [axis] else sensor_rank(file_name)
        if axis in ("x", "y", "z") and rank < len(_SENSORS):
            standard.append(f"{_SENSOR_NAMES[rank]} {axis}")
    return tuple(standard if len(set(standard)) == len(columns) else (" ".join(words(column)) for column in columns))


def read_signals(table: Table, file_name: str) -> list[Signal]:
    """One signal, or one for each sensor if their rows are mixed and a column tells them apart."""
    columns = sort_columns(table)
    for column in range(table.width) if table.header else ():
        if column == columns.roles.get("sensor") or (column not in columns.features and table.holds_words(column)):
            kinds = table.texts(column)
            takes_turns = 4 * sum(a != b for a, b in itertools.pairwise(kinds)) > len(kinds) and all(kinds)
            if 1 < len(set(kinds)) <= _MOST_SENSORS and (takes_turns or column == columns.roles.get("sensor")):
                in_order = sorted(set(kinds), key=lambda kind: (sensor_rank(kind), kind))
                return [_read_signal(table.where([k == kind for k in kinds]), columns, kind) for kind in in_order]
    return [_read_signal(table, columns, file_name)]


def _read_signal(table: Table, columns: Columns, file_name: str) -> Signal:
    features, time = columns.features, columns.roles.get("time")
    header = table.header if table.header and not all(table.header[column].isdecimal() for column in features) else None
    if header is None and time is None:
        features, time = _without_counters(table, features)
    if not features:
        raise InputError(f"{table.origin}: has no columns of sensor values")
    names = [header[column] for column in features] if header else ["x", "y", "z"] * (len(features) == 3)
    times = None if time is None or numbers_the_rows(table, time) else seconds(table, time)
    if times is not None and time is not None:
        for row in np.flatnonzero(np.diff(times) < -_LONGEST_STEP_BACK)[:1]:
            raise table.error(row + 1, time, "the clock jumps back; did it restart?")
    return Signal(table.origin, table.numbers(features), times, table.has_empty_rows, _channel_names(names, file_name))


def _without_counters(table: Table, columns: list[int]) -> tuple[list[int], int | None]:
    """For columns without names: sensors come in triples, after an index or a time or both."""
    time = None
    if len(columns) > 1 and not any(table.texts(columns[-1])):
        columns = columns[:-1]
    while len(columns) > 3 and len(columns) % 3:
        if ":" not in table.rows[0][columns[0]]:
            values = table.numbers(columns[:1])[:, 0]
            if counts_up(values):
                columns = columns[1:]
                continue
            if (np.diff(values) < 0).mean() > 0.1 or values[-1] <= values[0]:
                break
        time, columns = columns[0], columns[1:]
    return columns, time


def combine(signals: list[Signal], rate: float) -> Recording:
    """Sets signals side by side: on one grid of `rate` Hz over the time that they share, or else row by row."""
    origin = " and ".join(dict.fromkeys(signal.origin for signal in signals))
    names = sum((signal.names for signal in signals), ())
    if len(set(names)) != sum(signal.values.shape[1] for signal in signals):
        names = ()
    if any(signal.times is None for signal in signals):
        if len({(len(signal.values), signal.times is None) for signal in signals}) > 1:
            raise InputError(f"{origin}: sensor files need a time column each, or none and the same number of rows")
        values = inertial_recording(origin, np.hstack([signal.values for signal in signals])).values
        return Recording(origin, values, rows_uncertain=signals[0].rows_uncertain, sensors=names)
    clocks = [np.sort(signal.times) for signal in signals if signal.times is not None]
    start, end = max(clock[0] for clock in clocks), min(clock[-1] for clock in clocks)
    if end < start or 2 * (end - start) < min(clock[-1] - clock[0] for clock in clocks):
        raise InputError(f"{origin}: the files share less than half of their time; do they use one clock?")
    count = int(min((end - start) * rate + 1e-3, 1e15)) + 1
    check_shape(origin, (1, count, 1, sum(signal.values.shape[1] for signal in signals)))
    grid = np.arange(count) / rate
    values = inertial_recording(origin, np.hstack([_resample(signal, start, grid, rate) for signal in signals])).values
    rows = np.interp(grid, clocks[0] - start, np.arange(len(clocks[0])))
    return Recording(origin, values, times=grid + start, frame_numbers=np.round(rows, 3), sensors=names)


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
