"""The columns that keep a table's books (frame, time, track, label...), which are never features."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fastfusion.data.core.options import ColumnChoices
from fastfusion.data.formats.names import PERSON_WORDS, column_range, words
from fastfusion.data.formats.tables.header import filled
from fastfusion.data.formats.tables.table import Table
from fastfusion.data.formats.tables.trends import book_of, counts_up, is_steady, is_whole, rises
from fastfusion.errors import InputError

BY_FOLDER = "folder"  # as data.label_column: the folders give the classes, and no column does

_NUMBERED = "(id|idx|index|number|num|no|nr|name|code|type)?"
_ROLES = {
    "frame": r"frames?(id|idx|index|number|num|no|nr|count)?",
    "note": r"accuracy|subframe|(delta|diff)time\w*|time(delta|diff|zone)\w*",
    "time": r"t|ts|date|datetime|epoch\w*|millis\w*|ms|nanos\w*|seconds?(elapsed)?|elapsed\w*"
    r"|\w*time(stamps?)?(\w?s|sec\w*|milli\w*|micro\w*|nano\w*|fine|since\w*)?",
    "track": r"(track|tracking|tracker|person|body|pose|object)(id|idx|index|number)?|id",
    "joint": r"(joint|landmark|keypoint)(id|idx|index|name)?",
    "index": r"|index|idx|row|sample|samples|no|unnamed[0-9]+",
    "counter": r"\w*counter|(packet|sample|seq|sequence)(id|index|number|num|no|count)",
    "sensor": r"(sensor|device)(id|name|type)?|type",
    "label": rf"(\w*label|class|action|activity|target|category|gesture|exercise|annotation){_NUMBERED}",
    "subject": rf"({PERSON_WORDS}){_NUMBERED}",
    "recording": rf"(session|trial|recording|experiment|take|file|video|clip)(path|{_NUMBERED})",
    "split": r"split|subset",
    "image": r"image(id|name|path)?",
}
_CLOCK_TIME = re.compile(r"\s*([0-9-]+[T ])?[0-9]{1,2}:[0-9]{2}:[0-9]{2}([.,Z+ -].*)?")
_FASTEST_MILLISECONDS = 8


@dataclass(frozen=True)
class Columns:
    """
    Attributes:
        roles: the columns with each role. Those under "unnamed" hold words or runs of whole numbers, and those under
            "note" are not used. A "clock" is one by its values only. So is a "count", whose small whole steps are a
            camera's frames or a sensor's milliseconds.
        features: the others.
        size: the channels of each joint, where the features are coordinates that their names do not describe.
    """

    roles: dict[str, list[int]]
    features: list[int]
    size: int = 0

    def first(self, role: str) -> int | None:
        return next(iter(self.roles.get(role, ())), None)

    def subject_of(self, table: Table) -> str:
        """Who performs, if a column names one person throughout."""
        names = set() if (column := self.first("subject")) is None else set(filled(set(table.rows[:, column])))
        return names.pop() if len(names) == 1 else ""

    def keeping(self, table: Table, features: list[int], size: int = 0) -> "Columns":
        """With these features. Each other column that had no role gets the one that its values suggest."""
        roles = {role: [column for column in found if column not in features] for role, found in self.roles.items()}
        for column in sorted(set(self.features) - set(features)):
            roles.setdefault(_role_by_values(table, column), []).append(column)
        return Columns({role: found for role, found in roles.items() if found}, features, size)


def is_named(table: Table, column: int) -> bool:
    """pandas names columns by their numbers."""
    return bool(table.header and table.header[column] and not table.header[column].isdecimal())


@functools.lru_cache(maxsize=4096)
def role_by_name(name: str) -> str | None:
    found = words(name)
    if found[-1:] in (["x"], ["y"]) and len(found[0]) > 3:  # as pandas writes for a column of two merged tables
        role = role_by_name("_".join(found[:-1]))
        return role if role in ("frame", "time", "label", "subject") else None
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, "".join(found))), None)


def _role_by_values(table: Table, column: int) -> str:
    try:
        values = table.numbers([column])[:, 0]
    except InputError:
        return "note"
    if not np.isfinite(values).all():
        return "note"
    book, steps = book_of(values), np.diff(values)
    if book == "label":
        return "note" if is_named(table, column) else "unnamed"
    if book == "counter":
        return "frame" if (steps >= 0).all() and not counts_up(values) else "note"
    if is_whole(values) and rises(values) and (steps >= 0).all() and np.median(steps) < _FASTEST_MILLISECONDS:
        return "count"
    return "clock" if book or (rises(values) and not is_named(table, column)) else "note"


def sort_columns(table: Table, choices: ColumnChoices) -> Columns:
    """By the options, by the names, and by whether a column holds numbers at all."""
    chosen: dict[int, str] = {}
    for role in ("time", "label", "subject"):
        # A file to be labelled need not have the label or the subject of the training files.
        if (entry := getattr(choices, f"{role}_column")) not in (None, BY_FOLDER):
            chosen |= dict.fromkeys(pick(table, f"{role}_column", [entry], required=role == "time")[:1], role)
    roles: dict[str, list[int]] = defaultdict(list)
    features: list[int] = []
    for column, cell in enumerate(table.rows[0]):
        role_of_name = role_by_name(table.header[column]) if table.header else None
        if column in chosen:
            roles[chosen[column]].append(column)
        elif role_of_name == "index":
            roles[_index_role(table, column)].append(column)
        elif role_of_name:
            roles["note" if role_of_name in chosen.values() else role_of_name].append(column)
        elif ":" in cell and _CLOCK_TIME.fullmatch(cell):
            roles["clock"].append(column)
        elif not cell[-1:].isdigit() or cell[0].isalpha():
            is_text = table.holds_words(column)
            (roles["note" if is_named(table, column) else "unnamed"] if is_text else features).append(column)
        else:
            features.append(column)
    if "track" in roles:  # a bare "id" may only number the rows
        roles["track"].sort(key=lambda column: words(table.name(column)) == ["id"])
    return Columns(dict(roles), features)


def _index_role(table: Table, column: int) -> str:
    """A column without a name may hold an index or a label, but must not hide measurements."""
    if not any(table.texts(column)):
        return "note"
    if table.holds_words(column):
        return "unnamed" if is_steady(np.array(table.texts(column))) else "note"
    values = table.numbers([column])[:, 0]
    cause = "an index must be a whole number; give the column a name if it is something else"
    table.refuse(values != np.round(values), column, cause)
    return "unnamed" if len(values) > 1 and is_steady(values) and not is_named(table, column) else "note"


def pick(
    table: Table, option: str, entries: Iterable[str], aliases: Sequence[str] = (), *, required: bool = True
) -> list[int]:
    """The columns that an option lists: by name or alias, in which * stands for anything, or as 4 or 4-9 from 1."""
    picked = []
    for entry in entries:
        if (span := column_range(entry)) is not None:
            found = list(span) if span.start >= 0 and span.stop <= table.width else []
        else:
            pattern = re.compile(".*".join(" ?".join(words(part)) for part in entry.split("*")).replace(".*", " ?.*"))
            names = enumerate(table.header or ()), enumerate(aliases)
            found = sorted(
                {n for some in names for n, name in some if name and pattern.fullmatch(" ".join(words(name)))}
            )
        if required and not found:
            held = f"the columns {', '.join(table.header)[:300]}" if table.header else f"{table.width} unnamed columns"
            raise InputError(f"{table.origin}: data.{option} names {entry!r}, but the table has {held}")
        picked += found
    return list(dict.fromkeys(picked))
