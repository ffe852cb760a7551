"""The rows above a table's data: titles and comments, then names in one row or several, then perhaps units."""

import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fastfusion.data.formats.tables.units import as_unit

NO_VALUE = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none"})
NUMBER = re.compile(r"[-+−]?([0-9][0-9.,]*|[.,][0-9]+)(e[-+]?[0-9]+)?|[-+]?inf", re.IGNORECASE)
LONGEST_PREAMBLE = 100  # rows

COMMENT = ("#", "//", "%")
_CHANNEL = re.compile(r"([xyzw]|likelihood|confidence|conf|score|visibility)[0-9]*\s*([(\[].*)?", re.IGNORECASE)
_RATE = re.compile(
    r"\b(?:(?:update|sampl(?:e|ing)|output|data|frame)[ _]?(?:rate|freq[a-z]*)|fps|^trajectories|^devices)"
    r"\W*(?:hz\W*)?([0-9]+(?:[.,][0-9]+)?)\s*(k?)",
    re.IGNORECASE,
)
_UNIT = re.compile(r"\bunits?\W+([a-z]+)", re.IGNORECASE)

Row = list[str]


@dataclass(frozen=True)
class Header:
    """
    Attributes:
        start, end: the rows that name the columns. The data follows them.
        names: one for each column, with its unit in brackets.
        rate, unit: the rows a second and the unit of length, where the preamble states them.
    """

    start: int
    end: int
    names: list[str] | None
    rate: float | None = None
    unit: str = ""


def filled(cells: Iterable[str]) -> Iterator[str]:
    return (text for cell in cells if (text := cell.strip()).lower() not in NO_VALUE)


def find_header(rows: list[Row]) -> Header:
    head = rows[:LONGEST_PREAMBLE]
    # Rows of data have this many cells, and fill this many at least.
    width, extent = (statistics.mode(map(size, rows[:-10:-1])) for size in (len, _extent))
    start, end, names = _stacked_names(head) or _plain_names(head, width, extent)
    if names and rows[end + 1 :] and _holds_units(rows[end]):
        units = itertools.chain(rows[end], itertools.repeat(""))
        names = [
            f"{name} ({unit})" if name and unit.strip() else name for name, unit in zip(names, units, strict=False)
        ]
        end += 1
    return Header(start, end, names, *_stated(rows[:start]))


def _extent(row: Row) -> int:
    length = len(row)
    while length and not row[length - 1].strip():
        length -= 1
    return length


def _is_header(row: Row) -> bool:
    cells = list(filled(row))
    texts = list(itertools.filterfalse(NUMBER.fullmatch, cells))
    # pandas numbers the columns of a table that has no names.
    numbers = [cell for cell in cells if cell.isdecimal()]
    counting = [str(n) for n in range(len(cells) - len(texts) + 1)] if numbers[:1] in (["0"], ["1"]) else []
    counted = len(numbers) > 2 and numbers in (counting[:-1], counting[1:])
    return counted or 2 * sum(bool(re.search(r"[^\W\deE_]|^\W*[eE]", text)) for text in texts) > len(cells)


def _is_remark(row: Row, width: int) -> bool:
    """Whether a row is a title in one cell, or a comment."""
    cells = list(filter(str.strip, row))
    alone = len(cells) == 1 < width and any(not NUMBER.fullmatch(text) for text in filled(cells))
    return alone or (row[0].startswith(COMMENT) and len(row) != width)


def _plain_names(head: list[Row], width: int, extent: int) -> tuple[int, int, list[str] | None]:
    """One row of names, or none. Short rows are a preamble only if such a row follows them."""
    places = (place for place, row in enumerate(head) if not _is_remark(row, width))
    first = chosen = next(places, len(head))
    for place in itertools.chain([first], places) if first < len(head) else ():
        row = head[place]
        if _extent(row) >= extent and not (row[0].startswith(COMMENT) and any(map(_is_header, head[place + 1 :][:1]))):
            chosen = place if place == first or _is_header(row) else first
            break
    if chosen == len(head) or not _is_header(head[chosen]):
        return chosen, chosen, None
    return chosen, chosen + 1, [cell.strip().lstrip("#%/").strip() for cell in head[chosen]]


def _stacked_names(head: list[Row]) -> tuple[int, int, list[str]] | None:
    """Names from a row of joints or sensors above a row of axes, as DeepLabCut, Vicon and TRC files have."""
    for place, row in enumerate(head[1:], 1):
        if all(NUMBER.fullmatch("".join(other[-2:-1]).strip()) for other in head[place : place + 2]):
            break
        channels = {n: match for n, cell in enumerate(row) if (match := _CHANNEL.fullmatch(cell.strip()))}
        if len(channels) < 2 or 2 * len(channels) < len(list(filled(row))):
            continue
        starts = [n for n, match in channels.items() if match[1].lower() == "x"]
        above = [[cell.strip() for cell in other] + [""] * len(row) for other in head[:place]]
        for start in reversed(range(place)):
            groups = above[start]
            if not (starts and all(groups[n] for n in starts)) or NUMBER.fullmatch(groups[starts[0]]):
                continue
            if start and above[start - 1][0] == "individuals":
                groups = [f"{owner}:{joint}" for owner, joint in zip(above[start - 1], groups, strict=False)]
            if len({groups[n] for n in starts}) == len(starts) and (len(starts) > 1 or not row[0].strip() or starts[0]):
                return start, place + 1, _joined(groups, row, channels)
    return None


def _joined(groups: Row, row: Row, channels: dict[int, re.Match[str]]) -> list[str]:
    names, group = [], ""
    for column, cell in enumerate(row):
        if match := channels.get(column):
            group = groups[column] or group
            names.append(f"{group} {match[1]} {match[2] or ''}".strip())
        else:
            names.append("" if cell == "coords" else cell.strip() or groups[column])
    return names


def _holds_units(row: Row) -> bool:
    cells = [cell for cell in itertools.islice(filled(row), 12) if cell != "-"]
    return not any(map(NUMBER.fullmatch, cells)) and 2 * sum(map(bool, map(as_unit, cells))) > len(cells)


def _stated(preamble: list[Row]) -> tuple[float | None, str]:
    """The rate and the unit of length, each beside its key or below it."""
    pairs = [pair for keys, values in itertools.pairwise(preamble) for pair in zip(keys, values, strict=False)]
    facts = [" ".join(cells)[:500] for cells in (*preamble, *pairs)]
    rates = (float(rate[1].replace(",", ".")) * (1000 if rate[2] else 1) for rate in map(_RATE.search, facts) if rate)
    units = (as_unit(unit[1]) for unit in map(_UNIT.search, facts) if unit)
    return next(filter(None, rates), None), next(filter(None, units), "")
