"""When each row of a table was recorded."""

import re

import numpy as np

from fastfusion.data.formats.names import words
from fastfusion.data.formats.tables.columns import Columns
from fastfusion.data.formats.tables.header import filled
from fastfusion.data.formats.tables.table import Table
from fastfusion.data.formats.tables.trends import counts_up, is_whole
from fastfusion.data.formats.tables.units import QUANTITY, SIZE, as_unit

LONGEST_STEP_BACK = 0.5  # seconds; samples may arrive a little out of order
RESTART = "the clock jumps back; did it restart?"

_DAY = 86_400
_UNITS = (1.0, 1e-3, 1e-6, 1e-9)


def time_column(table: Table, columns: Columns, *, of_poses: bool = False) -> int | None:
    """Of several, the first that is not much coarser than the finest: a date may stand before the timestamp.

    A column that is a clock only by its values comes after those that are named so.
    """
    roles = ("time", "clock") if of_poses or "time" in columns.roles else ("clock", "count")
    found = [column for role in roles for column in columns.roles.get(role, ()) if any(filled(table.rows[:, column]))]
    if len(found) < 2:
        return next(iter(found), None)
    moments = [len(set(table.rows[:, column])) for column in found]
    return next(column for column, count in zip(found, moments, strict=True) if 2 * count > max(moments))


def row_times(table: Table, columns: Columns, *, of_poses: bool = False) -> np.ndarray | None:
    """In seconds, by the time column or else by the rate that the file states. None if it has neither.

    In a table `of_poses`, a frame may have a row for each body or joint.
    """
    column = time_column(table, columns, of_poses=of_poses)
    if column is not None and (times := _seconds(table, column, of_poses)) is not None:
        return times
    if not table.rate:
        return None
    # A counter shows where rows were lost.
    for counter in (*columns.roles.get("frame", ()), *columns.roles.get("counter", ())):
        counts = table.numbers([counter])[:, 0]
        if of_poses and counter == columns.first("frame"):
            return (counts - counts.min()) / table.rate
        steps = np.diff(counts)
        if len(steps) and np.isfinite(steps).all() and np.median(steps) == 1:
            period = 2 ** np.ceil(np.log2(np.abs(counts).max() + 1))  # after which it starts again
            return np.r_[0, np.cumsum(np.where(steps < -100, steps + period, steps))] / table.rate
    return np.arange(len(table.rows)) / table.rate


def _seconds(table: Table, column: int, of_poses: bool) -> np.ndarray | None:
    """From ISO dates, clock times or numbers. None for 0, 1, 2... in no stated unit, which only number the rows.

    A number's unit comes from the column's name, or from the file's rate. Failing those, it is the one of s, ms, µs
    and ns that puts the rate between 1.3 and 1,300 Hz.
    """
    if ":" in table.rows[0, column]:
        import pandas as pd

        texts = [text.replace(",", ".") for text in table.texts(column)]
        dated = [text if "-" in text[:5] else f"2000-01-01 {text}" for text in texts]
        moments = pd.to_datetime(dated, format="ISO8601", utc=True, errors="coerce")
        table.refuse(moments.isna(), column, "{cell!r} is not a time such as 2024-01-31 14:05:09.250")
        times = moments.tz_localize(None).to_numpy("datetime64[us]").astype(np.int64) / 1e6
        return times if "-" in texts[0][:5] else np.unwrap(times, period=_DAY)
    values = table.complete(column)
    named = map(as_unit, words(re.sub(r"[()\[\]]", " ", table.name(column))))
    if unit := next((unit for unit in named if QUANTITY.get(unit) == "time"), None):
        return values * SIZE[unit]
    distinct = np.unique(values)
    if len(distinct) < 2:
        return values
    if distinct[0] in (0, 1) and counts_up(distinct) and (of_poses or len(distinct) == len(values)):
        return None
    usual_step = float(np.median(np.diff(distinct)))
    if table.rate and is_whole(values):
        return values * 10 ** np.round(-np.log10(usual_step * table.rate))
    return values * next((unit for unit in _UNITS if usual_step * unit < 0.75), _UNITS[-1])
