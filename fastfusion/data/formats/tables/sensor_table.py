"""Inertial data in tables: which columns are channels, what they are called, and when each row was measured."""

import functools
import re
from collections import Counter

import numpy as np

from fastfusion.data.formats.format import Hints
from fastfusion.data.formats.names import (
    AXES,
    SENSOR_NAMES,
    channel_name,
    is_motion,
    names_a_sensor,
    sensor_in_file_name,
    sensor_rank,
)
from fastfusion.data.formats.signals import Signal
from fastfusion.data.formats.tables.clock import LONGEST_STEP_BACK, RESTART, row_times, time_column
from fastfusion.data.formats.tables.columns import Columns, is_named, pick, sort_columns
from fastfusion.data.formats.tables.header import NUMBER, filled
from fastfusion.data.formats.tables.table import Table
from fastfusion.data.formats.tables.trends import ENOUGH_ROWS, book_of, curves, is_steady, is_whole, rises, unevenness
from fastfusion.data.formats.tables.units import QUANTITY, split_unit
from fastfusion.errors import InputError

_MOST_SENSORS = 8
_GAUSS = {"g": "gauss", "mg": "mgauss"}


@functools.lru_cache(maxsize=4096)
def _channel(column: str, sensor: str = "") -> tuple[str, str]:
    """A channel's name and unit. A bare axis is of the sensor that the file or the unit names."""
    bare, unit = split_unit(column)
    name = channel_name(bare)
    if name in AXES:
        measured = QUANTITY[unit] if QUANTITY.get(unit) in SENSOR_NAMES else ""
        name = channel_name(f"{sensor or measured} {name}")
    return name, _GAUSS.get(unit, unit) if "mag" in name.split() else unit


def sensor_columns(table: Table, hints: Hints, file_name: str) -> Columns:
    """The channels are the columns that the user or the run names, or else those that are known to be channels."""
    columns, sensor = sort_columns(table, hints), sensor_in_file_name(file_name)
    names = [_channel(table.name(column), sensor)[0] * is_named(table, column) for column in range(table.width)]
    if hints.sensor_columns:
        # The file of one sensor need not hold the columns of the others.
        return columns.keeping(table, pick(table, "sensor_columns", hints.sensor_columns, names, required=not sensor))
    if any(names[column] for column in columns.features):
        features = _named_channels(table, columns.features, names, set(map(channel_name, hints.sensors)))
        columns = columns.keeping(table, features)
    else:
        columns = columns.keeping(table, _unnamed_channels(table, columns.features))
    if not columns.features:
        raise InputError(f"{table.origin}: has no columns of sensor values; data.sensor_columns can name them")
    return columns


def _named_channels(table: Table, candidates: list[int], names: list[str], of_run: set[str]) -> list[int]:
    # An axis with its fellows is known too. A "y" alone may be the label.
    stems = {column: names[column][:-1] for column in candidates if names[column].rpartition(" ")[2] in AXES}
    vectors = {stem for stem, axes in Counter(stems.values()).items() if axes >= min(2, len(candidates))}
    known = [column for column in candidates if is_motion(names[column]) or stems.get(column) in vectors]
    known += [column for column, name in enumerate(names) if name in of_run and column not in known]
    channels = list(known)
    for column in (column for column in candidates if column not in known and not (known and of_run)):
        if known and not any(map(NUMBER.fullmatch, filled(table.rows[:, column]))):
            continue  # such as a serial number
        values = table.numbers([column])[:, 0]
        values = values[np.isfinite(values)]
        if len(values) < ENOUGH_ROWS and not known:
            channels.append(column)
        elif book_of(values) or (known and (is_steady(values) or rises(values) or rises(-values))):
            continue
        elif names_a_sensor(names[column]) or not (
            known or is_steady(values) or (len(candidates) % 3 and _ticks(values))
        ):
            channels.append(column)
        else:
            raise _doubt(table, column, known or [other for other in candidates if other != column])
    return sorted(channels) or candidates


def _ticks(values: np.ndarray) -> bool:
    """Whether a column could be a clock that jitters."""
    return rises(values) and (len(values) < ENOUGH_ROWS or not curves(values))


def _unnamed_channels(table: Table, candidates: list[int]) -> list[int]:
    """Sensors come in triples, and counters, clocks and labels stand before or after them."""
    values = dict(zip(candidates, table.numbers(candidates).T, strict=True))
    book = functools.cache(lambda column: book_of(values[column]))
    channels, enough_rows = list(candidates), len(table.rows) >= ENOUGH_ROWS
    while channels:
        edges = channels[0], channels[-1]
        books = [column for column in edges if enough_rows and book(column)]
        if not books and len(channels) > 3 and len(channels) % 3:
            # Less evidence will do against a column that spoils the triples.
            books = [column for column in edges if book(column) or _ticks(values[column])]
            books.sort(key=lambda column: (not book(column), unevenness(values[column])))
        if not books:
            break
        channels.remove(books[0])
    if not (channels and enough_rows):
        return channels or candidates

    # A label may stand among the channels too. An axis that is dead reads 0.
    whole = [column for column in channels if values[column][0].is_integer() and is_whole(values[column])]
    whole = [column for column in whole if 2 * len(whole) < len(channels) and values[column].any()]
    suspects = [column for column in whole if book(column)]
    if len(channels) % 3:
        suspects = whole + [column for column in channels if is_steady(values[column]) or book(column)]
        suspects += [column for column in edges if len(channels) % 3 == 1 and rises(values[column])]
        suspects += [column for column in candidates if column not in channels and book(column) == "label"]
    if suspects:
        raise _doubt(table, suspects[0], [column for column in channels if column not in suspects])
    return channels


def _doubt(table: Table, column: int, likely: list[int]) -> InputError:
    example = re.sub(r"(?<=.{150}),.*", ", ...", ", ".join(f'"{table.name(other)}"' for other in likely), count=1)
    return InputError(
        f"{table.origin}: is the column {table.name(column)} a sensor's channel? "
        f"List the channels in data.sensor_columns, as in [{example}]"
    )


def read_signals(table: Table, columns: Columns, file_name: str) -> list[Signal]:
    """One signal, or one for each sensor if their rows are mixed and a column tells them apart.

    `columns` come from `sensor_columns`, perhaps of a table of which this is a part.
    """
    if not columns.features:
        return []
    for column in sorted(c for role in ("sensor", "note", "unnamed") for c in columns.roles.get(role, ())):
        if column == columns.first("sensor") or table.holds_words(column):
            kinds = np.array(table.texts(column))
            takes_turns = 4 * (kinds[1:] != kinds[:-1]).sum() > len(kinds) and all(kinds)
            if 1 < len(set(kinds)) <= _MOST_SENSORS and (takes_turns or column == columns.first("sensor")):
                in_order = sorted(set(kinds.tolist()), key=lambda kind: (sensor_rank(kind), kind))
                return [
                    _read_signal(table.where(kinds == kind), columns, sensor_in_file_name(kind) or kind)
                    for kind in in_order
                ]
    return [_read_signal(table, columns, sensor_in_file_name(file_name))]


def _read_signal(table: Table, columns: Columns, sensor: str) -> Signal:
    features = columns.features
    if any(is_named(table, column) for column in features):
        channels = [_channel(table.name(column), sensor) for column in features]
    else:
        channels = [_channel(axis, sensor) for axis in "xyz" if len(features) == 3]
    if (times := row_times(table, columns)) is not None:
        table.refuse(np.diff(times, prepend=times[0]) < -LONGEST_STEP_BACK, time_column(table, columns) or 0, RESTART)
    names, units = tuple(name for name, _ in channels), tuple(unit for _, unit in channels)
    return Signal(
        table.origin, table.numbers(features), times, table.has_empty_rows, names, units, columns.subject_of(table)
    )
