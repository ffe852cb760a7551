"""Delimited text as people save it. Everything that reads a CSV file comes through here.

`pandas.read_csv` cannot take the place of `csv`: it reads a row that was cut short as one with empty cells, and
importing it takes about as long as loading a hundred clips.
"""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastfusion.data.core.limits import MAX_FILE_BYTES
from fastfusion.data.core.sources import Source
from fastfusion.errors import InputError
from fastfusion.files import blaming

SUFFIXES = (".csv", ".tsv", ".txt")

_NO_VALUE = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none"})
_NUMBER = re.compile(r"[-+−]?([0-9][0-9.,]*|[.,][0-9]+)(e[-+]?[0-9]+)?|[-+]?inf", re.IGNORECASE)
_COULD_BE_THOUSANDS = re.compile(r"[-+−]?[1-9][0-9]{0,2}(,[0-9]{3})+")
_MAX_CELLS = MAX_FILE_BYTES // 16
_HEAD_BYTES, _HEAD_ROWS = 256 << 10, 30


@dataclass(frozen=True)
class Table:
    """Rows of equal width, without titles and blank rows.

    Attributes:
        lines: each row's line in the file.
        has_empty_rows: whether rows of empty cells were skipped between the others.
    """

    origin: str
    header: list[str] | None
    rows: list[list[str]]
    lines: list[int]
    has_empty_rows: bool

    @property
    def width(self) -> int:
        return len(self.header or self.rows[0])

    def texts(self, column: int) -> list[str]:
        return [row[column].strip() for row in self.rows]

    def where(self, chosen: Sequence[bool]) -> "Table":
        rows, lines = list(itertools.compress(self.rows, chosen)), list(itertools.compress(self.lines, chosen))
        return Table(self.origin, self.header, rows, lines, self.has_empty_rows)

    def holds_words(self, column: int) -> bool:
        """Whether a column has remarks, and nothing that might be a measurement."""
        cells = (text for row in self.rows if (text := row[column].strip()).lower() not in _NO_VALUE)
        first = next(cells, "0")
        return all(text[0].isalpha() and not _NUMBER.fullmatch(text) for text in itertools.chain([first], cells))

    def numbers(self, columns: Sequence[int]) -> np.ndarray:
        """float64 [rows, columns], with NaN for cells that hold no value."""
        values = np.empty((len(self.rows), len(columns)))
        for place, column in enumerate(columns):
            try:
                values[:, place] = [float(row[column]) for row in self.rows]
            except ValueError:
                values[:, place] = [self.number(row, column) for row in range(len(self.rows))]
        return values

    def number(self, row: int, column: int) -> float:
        text = self.rows[row][column].strip()
        if text.lower() in _NO_VALUE:
            return np.nan
        if "," in text and _NUMBER.fullmatch(text) and not self._has_decimal_commas:
            raise self.error(row, column, f"the comma in {text!r} could mark decimals or thousands; write 1234.5")
        try:
            return float(text.replace(",", ".").replace("−", "-"))
        except ValueError:
            raise self.error(row, column, f"{text[:40]!r} is not a number") from None

    def error(self, row: int, column: int, cause: str) -> InputError:
        name = self.header[column] if self.header and self.header[column] else column + 1
        return InputError(f"{self.origin}: line {self.lines[row]}, column {name}: {cause}")

    @cached_property
    def _has_decimal_commas(self) -> bool:
        numbers = [text for row in self.rows for cell in row if _NUMBER.fullmatch(text := cell.strip())]
        no_points = not any("." in number for number in numbers)
        return no_points and any("," in number and not _COULD_BE_THOUSANDS.fullmatch(number) for number in numbers)


def _delimiter(text: str) -> str:
    """The one that gives most of the first rows the same width. Commas come last: they may be decimal marks."""
    sample = list(itertools.islice(filter(str.strip, io.StringIO(text, newline=None)), _HEAD_ROWS))

    def agreement(delimiter: str) -> int:
        widths = Counter(len(row) for row in csv.reader(sample, delimiter=delimiter) if len(row) > 1)
        return max(widths.values(), default=0)

    best = max("\t;|,", key=agreement)
    return best if 2 * agreement(best) >= len(sample) or not _NUMBER.match(sample[-1].strip()) else " "


def _is_header(row: list[str]) -> bool:
    cells = [text for cell in row if (text := cell.strip()).lower() not in _NO_VALUE]
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    # pandas numbers the columns of a table that has no names.
    counted = len(numbers) > 2 and any(
        numbers == [str(n) for n in range(first, first + len(numbers))] for first in (0, 1)
    )
    return counted or 2 * sum(any(map(str.isalpha, cell)) for cell in cells if cell not in numbers) > len(cells)


def _is_title(row: list[str], width: int) -> bool:
    filled = [text for cell in row if (text := cell.strip())]
    alone = len(filled) == 1 and width > 1 and not _NUMBER.fullmatch(filled[0]) and filled[0].lower() not in _NO_VALUE
    return alone or (row[0].startswith("#") and len(row) != width)


def read_table(source: Source, *, head_only: bool = False) -> Table:
    """With `head_only`, just the first rows, which are enough to tell what the table is."""
    content = source.read_bytes(_HEAD_BYTES if head_only else MAX_FILE_BYTES)
    if head_only and len(content) == _HEAD_BYTES:
        content = b"".join(content.splitlines(keepends=True)[:-1]) or content
    with blaming(source, UnicodeDecodeError, what="not UTF-8 text; save it as CSV in UTF-8"):
        text = content.decode("utf-8-sig")
    if not text.strip() or "\0" in text:
        raise InputError(
            f"{source}: " + ("not UTF-8 text; save it as CSV in UTF-8" if text.strip() else "the file is empty")
        )
    rows, lines, empty_lines = [], [], []
    with blaming(source, csv.Error):
        delimiter = _delimiter(text)
        if text.count(delimiter) + text.count("\n") > _MAX_CELLS:
            raise InputError(f"{source}: has more cells than the limit of {_MAX_CELLS:,}")
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            if any(map(str.strip, row)):
                rows.append(row if delimiter != " " else [cell for cell in row if cell and cell != "#"])
                lines.append(reader.line_num)
            elif len(row) > 1:
                empty_lines.append(reader.line_num)
            if head_only and len(rows) == _HEAD_ROWS:
                break

    usual_width = max(Counter(map(len, reversed(rows))).items(), key=lambda item: item[1], default=(0, 0))[0]
    first = next((n for n, row in enumerate(rows) if row and not _is_title(row, usual_width)), len(rows))
    header = (
        [cell.strip().removeprefix("#").strip() for cell in rows[first]]
        if rows[first:] and _is_header(rows[first])
        else None
    )
    if len(rows) <= first + bool(header):
        raise InputError(f"{source}: has no rows of data")
    width = len(header or rows[first])
    while header and width > usual_width and not header[width - 1]:
        width -= 1
    if not header and width > 1 and not any("".join(row[width - 1 :]).strip() for row in rows[first:]):
        width -= any("".join(row[width - 2 :]).strip() for row in rows[first:])  # each line ends in a delimiter
    for row, line in zip(rows[first:], lines[first:], strict=True):
        if len(row) < width or any(map(str.strip, row[width:])):
            raise InputError(
                f"{source}: line {line} is {len(row)} wide, but line {lines[first]} has {width} fields. "
                "Is the file cut short, or is there a title or a note beside the table?"
            )
    first += bool(header)
    has_empty_rows = any(lines[first - bool(header)] < line < lines[-1] for line in empty_lines)
    return Table(
        str(source), header and header[:width], [row[:width] for row in rows[first:]], lines[first:], has_empty_rows
    )
