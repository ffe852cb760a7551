"""Inertial data in tables: which columns are channels, what they are called, and when each row was measured."""

import numpy as np

from fastfusion.data.formats.names import SENSORS, sensor_rank, words
from fastfusion.data.formats.signals import Signal
from fastfusion.data.formats.tables.columns import Columns, counts_up, numbers_the_rows, seconds, sort_columns
from fastfusion.data.formats.tables.table import Table
from fastfusion.errors import InputError

_SENSOR_NAMES = ("acc", "gyro", "mag")
_MOST_SENSORS = 8
_LONGEST_STEP_BACK = 0.5  # seconds
_INITIALS = {"a": 0, "g": 1, "w": 1, "m": 2}


def _channel_names(columns: list[str], file_name: str) -> tuple[str, ...]:
    """Names such as "gyro z" where the columns and the file tell that much, else the columns' own words."""
    standard = []
    for column in columns:
        found = words(column)
        axis = next((word for word in reversed(found) if word in ("x", "y", "z")), "".join(found)[-1:])
        initial = _INITIALS.get("".join(found)[:-1], len(SENSORS))
        rank = min(sensor_rank(column), initial) if found != [axis] else sensor_rank(file_name)
        if axis in ("x", "y", "z") and rank < len(SENSORS):
            standard.append(f"{_SENSOR_NAMES[rank]} {axis}")
    return tuple(standard if len(set(standard)) == len(columns) else (" ".join(words(column)) for column in columns))


def read_signals(table: Table, file_name: str) -> list[Signal]:
    """One signal, or one for each sensor if their rows are mixed and a column tells them apart."""
    columns = sort_columns(table)
    for column in range(table.width) if table.header else ():
        if column == columns.roles.get("sensor") or (column not in columns.features and table.holds_words(column)):
            kinds = np.array(table.texts(column))
            takes_turns = 4 * (kinds[1:] != kinds[:-1]).sum() > len(kinds) and all(kinds)
            if 1 < len(set(kinds)) <= _MOST_SENSORS and (takes_turns or column == columns.roles.get("sensor")):
                in_order = sorted(set(kinds.tolist()), key=lambda kind: (sensor_rank(kind), kind))
                return [_read_signal(table.where(kinds == kind), columns, kind) for kind in in_order]
    return [_read_signal(table, columns, file_name)]


def _read_signal(table: Table, columns: Columns, file_name: str) -> Signal:
    features, time = columns.features, columns.roles.get("time")
    header = table.header if table.header and not all(table.header[column].isdecimal() for column in features) else None
    if header is None and time is None:
        features, time = _without_counters(table, features)
    if not features:
        raise InputError(f"{table.origin}: has no columns of sensor values")
    names = [header[column] for column in features] if header else ["x", "y", "z"] * (len(features) == 3)
    times = None
    if time is not None and not numbers_the_rows(table, time):
        times = seconds(table, time)
        table.refuse(
            np.diff(times, prepend=times[0]) < -_LONGEST_STEP_BACK, time, "the clock jumps back; did it restart?"
        )
    return Signal(table.origin, table.numbers(features), times, table.has_empty_rows, _channel_names(names, file_name))


def _without_counters(table: Table, columns: list[int]) -> tuple[list[int], int | None]:
    """For columns without names: sensors come in triples, after an index or a time or both."""
    time = None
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
