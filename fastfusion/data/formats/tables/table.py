"""Delimited text as people save it. Everything that reads a CSV file comes through here.

`csv` splits the cells and NumPy converts them. `pandas.read_csv` is slower on files of one clip's size, and it reads a
row that was cut short as one with empty cells.
"""

import csv
import io
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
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
        rows: the cells' texts [rows, columns].
        lines: each row's line in the file.
        has_empty_rows: whether rows of empty cells were skipped between the others.
    """

    origin: str
    header: list[str] | None
    rows: np.ndarray
    lines: np.ndarray
    has_empty_rows: bool

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    def texts(self, column: int) -> list[str]:
        return list(map(str.strip, self.rows[:, column]))

    def where(self, chosen: np.ndarray) -> "Table":
        return replace(self, rows=self.rows[chosen], lines=self.lines[chosen])

    def holds_words(self, column: int) -> bool:
        """Whether a column has remarks, and nothing that might be a measurement."""
        cells = _filled(self.rows[:, column])
        first = next(cells, "0")
        return all(text[0].isalpha() and not _NUMBER.fullmatch(text) for text in itertools.chain([first], cells))

    def numbers(self, columns: Sequence[int]) -> np.ndarray:
        """float64 [rows, columns], with NaN for cells that hold no value."""
        try:
            return self.rows[:, columns].astype(np.float64)
        except ValueError:
            return np.array([[self.number(row, column) for column in columns] for row in range(len(self.rows))])

    def complete(self, column: int) -> np.ndarray:
        """A column of numbers that every row must have."""
        values = self.numbers([column])[:, 0]
        self.refuse(~np.isfinite(values), column, "the value is missing")
        return values

    def number(self, row: int, column: int) -> float:
        text = self.rows[row, column].strip()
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

    def refuse(self, wrong: np.ndarray, column: int, cause: str) -> None:
        """Raises for the first row that is `wrong`, if any is."""
        if wrong.any():
            raise self.error(int(wrong.argmax()), column, cause.format(cell=self.rows[wrong.argmax(), column].strip()))

    @cached_property
    def _has_decimal_commas(self) -> bool:
        numbers = list(filter(_NUMBER.fullmatch, _filled(self.rows.flat)))
        no_points = not any("." in number for number in numbers)
        return no_points and any("," in number and not _COULD_BE_THOUSANDS.fullmatch(number) for number in numbers)


def _filled(cells: Iterable[str]) -> Iterator[str]:
    return (text for cell in cells if (text := cell.strip()).lower() not in _NO_VALUE)


def _delimiter(text: str) -> str:
    """The one that gives most of the first rows the same width. Commas come last: they may be decimal marks."""
    sample = list(itertools.islice(filter(str.strip, io.StringIO(text, newline=None)), _HEAD_ROWS))

    def agreement(delimiter: str) -> int:
        widths = Counter(len(row) for row in csv.reader(sample, delimiter=delimiter) if len(row) > 1)
        return max(widths.values(), default=0)

    best = max("\t;|,", key=agreement)
    return best if 2 * agreement(best) >= len(sample) or not _NUMBER.match(sample[-1].strip()) else " "


def _is_header(row: list[str]) -> bool:
    cells = list(_filled(row))
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    # pandas numbers the columns of a table that has no names.
    counting = [str(n) for n in range(len(numbers) + 1)]
    counted = len(numbers) > 2 and numbers in (counting[:-1], counting[1:])
    return counted or 2 * sum(any(map(str.isalpha, cell)) for cell in cells if cell not in numbers) > len(cells)


def _is_title(row: list[str], width: int) -> bool:
    filled = list(filter(str.strip, row))
    alone = len(filled) == 1 < width and any(not _NUMBER.fullmatch(text) for text in _filled(filled))
    return alone or (row[0].startswith("#") and len(row) != width)


def read_table(source: Source, *, head_only: bool = False) -> Table:
    """With `head_only`, just the first rows, which are enough to tell what the table is."""
    content = source.read_bytes(_HEAD_BYTES if head_only else MAX_FILE_BYTES)
    if head_only and len(content) == _HEAD_BYTES:
        content = b"".join(content.splitlines(keepends=True)[:-1]) or content
    with blaming(source, UnicodeDecodeError, what="not UTF-8 text; save it as CSV in UTF-8"):
        text = content.decode("utf-8-sig")
    if "\0" in text:
        raise InputError(f"{source}: not UTF-8 text; save it as CSV in UTF-8")
    if not text.strip():
        raise InputError(f"{source}: the file is empty")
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

    usual_width = statistics.mode(map(len, reversed(rows or [[]])))
    first = next((n for n, row in enumerate(rows) if row and not _is_title(row, usual_width)), len(rows))
    rows, lines = rows[first:], lines[first:]
    named = bool(rows) and _is_header(rows[0])
    if len(rows) <= named:
        raise InputError(f"{source}: has no rows of data")
    header = [cell.strip().removeprefix("#").strip() for cell in rows[0]] if named else None
    width = len(rows[0])
    while header and width > usual_width and not header[width - 1]:
        width -= 1
    if not header and width > 1 and not any("".join(row[width - 1 :]).strip() for row in rows):
        width -= any("".join(row[width - 2 :]).strip() for row in rows)  # each line ends in a delimiter
    for row, line in zip(rows, lines, strict=True):
        if len(row) < width or any(map(str.strip, row[width:])):
            raise InputError(
                f"{source}: line {line} is {len(row)} wide, but line {lines[0]} has {width} fields. "
                "Is the file cut short, or is there a title or a note beside the table?"
            )
    cells = np.array([row[:width] for row in rows[named:]], object)
    has_empty_rows = any(lines[0] < line < lines[-1] for line in empty_lines)
    return Table(str(source), header and header[:width], cells, np.array(lines[named:]), has_empty_rows)
