"""The columns that keep a table's books (frame, time, track, index), which are never features."""

import functools
import re
from dataclasses import dataclass

import numpy as np

from fastfusion.data.formats.names import words
from fastfusion.data.formats.tables.table import Table

_ROLES = {
    "frame": r"frames?(id|idx|index|number|num|no|nr|count)?",
    "time": r"t|ts|date|datetime|epoch\w*|millis\w*|ms|nanos\w*|seconds?(elapsed)?|elapsed\w*"
    r"|\w*time(stamps?)?(\w?s|sec\w*|milli\w*)?",
    "track": r"(track|tracking|tracker|person|body|pose|object)(id|idx|index|number)?|id",
    "joint": r"(joint|landmark|keypoint)(id|idx|index|name)?",
    "index": r"|index|idx|row|sample|samples|no|unnamed[0-9]+",
    "sensor": r"(sensor|device)(id|name|type)?|type",
    "description": r"(label|class|action|activity|target|category|gesture|exercise|subject|user|participant|session"
    r"|trial|file|video|image|clip)(id|name|path)?|accuracy",
}
_UNITS = {
    1.0: ("s", "sec", "secs", "second", "seconds"),
    1e-3: ("ms", "msec", "millis", "milliseconds"),
    1e-6: ("us", "µs", "μs", "micros", "microseconds"),
    1e-9: ("ns", "nanos", "nanoseconds"),
}


@dataclass(frozen=True)
class Columns:
    """The first column with each role, and the columns that have none."""

    roles: dict[str, int]
    features: list[int]


@functools.lru_cache(maxsize=4096)
def _role(name: str) -> str | None:
    key = "".join(words(name)) if name != "?" else name
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, key)), None)


def sort_columns(table: Table) -> Columns:
    roles: dict[str, int] = {}
    features = []
    for column, name in enumerate(table.header or ["?"] * table.width):
        role = _role(name)
        if role == "index" and any(table.texts(column)):
            # A column without a name may hold an index, but must not hide measurements.
            values = table.numbers([column])[:, 0]
            cause = "an index must be a whole number; give the column a name if it is something else"
            table.refuse(values != np.round(values), column, cause)
        if role is None:
            if not (table.header and table.holds_words(column)):
                features.append(column)
        elif role not in roles or (role == "track" and words((table.header or [])[roles[role]]) == ["id"]):
            roles[role] = column
    return Columns(roles, features)


def seconds(table: Table, column: int) -> np.ndarray:
    """A time column in seconds: ISO dates, clock times, or numbers.

    A number's unit comes from the column's name. Failing that, it is the one of s, ms, µs and ns that puts the rate
    between 1.3 and 1,300 Hz.
    """
    if ":" in table.rows[0, column]:
        import pandas as pd

        dated = [text if "-" in text[:5] else f"2000-01-01 {text}" for text in table.texts(column)]
        moments = pd.to_datetime(dated, format="ISO8601", utc=True, errors="coerce")
        table.refuse(moments.isna(), column, "{cell!r} is not a time such as 2024-01-31 14:05:09.250")
        return moments.tz_localize(None).to_numpy("datetime64[us]").astype(np.int64) / 1e6
    values = table.complete(column)
    unit = _named_unit(table, column)
    steps = np.diff(np.unique(values))
    usual_step = float(np.median(steps)) if len(steps) else 0
    return values * (unit or next((unit for unit in _UNITS if usual_step * unit < 0.75), 1e-9))


def _named_unit(table: Table, column: int) -> float | None:
    named = words(re.sub(r"[()\[\]]", " ", table.header[column])) if table.header else []
    return next((unit for unit, names in _UNITS.items() if set(names) & set(named)), None)


def numbers_the_rows(table: Table, column: int) -> bool:
    """Whether a time column holds 0, 1, 2... in no stated unit, and so tells nothing about the rate."""
    if _named_unit(table, column) or ":" in table.rows[0, column]:
        return False
    values = table.complete(column)
    return len(values) > 1 and values[0] in (0, 1) and counts_up(values)


def counts_up(values: np.ndarray) -> bool:
    """Whether a column without a name is an index: whole numbers in steps of one."""
    return bool(values[0] == np.round(values[0]) and (np.diff(values) == 1).all())
