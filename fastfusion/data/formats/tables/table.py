"""Delimited text as people save it. Everything that reads a CSV file comes through here.

`csv` splits the cells and NumPy converts them. `pandas.read_csv` is slower on files of one clip's size, and it reads a
row that was cut short as one with empty cells.
"""

import csv
import io
import itertools
import operator
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastfusion.data.core.limits import MAX_FILE_BYTES
from fastfusion.data.core.sources import Source
from fastfusion.data.formats.tables.header import COMMENT, LONGEST_PREAMBLE, NO_VALUE, NUMBER, Row, filled, find_header
from fastfusion.errors import InputError
from fastfusion.files import blaming

SUFFIXES = (".csv", ".tsv", ".txt", ".trc")

_COULD_BE_THOUSANDS = re.compile(r"[-+−]?[1-9][0-9]{0,2}(,[0-9]{3})+")
_MAX_CELLS = MAX_FILE_BYTES // 16
_POINT = re.compile(r"[\[(]? *[-+0-9.e]+(,? +[-+0-9.e]+|,[-+0-9.e]+(?=.*[\])])){1,3} *[\])]?", re.IGNORECASE)
_SPACED_THOUSANDS = re.compile(r"-?[0-9]{1,3}( [0-9]{3})+(\.[0-9]+)?")
_HEAD_BYTES, _HEAD_ROWS = 256 << 10, 30


@dataclass(frozen=True)
class Table:
    """Rows of equal width, without titles and blank rows.

    Attributes:
        rows: the cells' texts [rows, columns].
        lines: each row's line in the file.
        has_empty_rows: whether rows of empty cells were skipped between the others.
        rate, unit: the rows a second and the unit of length, where a preamble states them.
        made_up_axes: whether each cell held a point, whose numbers were given the names x, y, z and c.
    """

    origin: str
    header: list[str] | None
    rows: np.ndarray
    lines: np.ndarray
    has_empty_rows: bool
    rate: float | None = None
    unit: str = ""
    made_up_axes: bool = False

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    def name(self, column: int) -> str:
        """For messages."""
        return (self.header and self.header[column]) or str(column + 1)

    def texts(self, column: int) -> list[str]:
        return list(map(str.strip, self.rows[:, column]))

    def where(self, chosen: np.ndarray | slice) -> "Table":
        return replace(self, rows=self.rows[chosen], lines=self.lines[chosen])

    def part(self, rows: np.ndarray) -> "Table":
        """These rows, as a table whose messages say which they are."""
        return replace(self.where(rows), origin=f"{self.origin}, lines {self.lines[rows[0]]} to {self.lines[rows[-1]]}")

    def holds_words(self, column: int) -> bool:
        """Whether a column has remarks, and nothing that might be a measurement."""
        cells = filled(self.rows[:, column])
        first = next(cells, "0")
        return all(text[0].isalpha() and not NUMBER.fullmatch(text) for text in itertools.chain([first], cells))

    def numbers(self, columns: Sequence[int]) -> np.ndarray:
        """float64 [rows, columns], with NaN for cells that hold no value."""
        if self._all_numbers is not None:
            return self._all_numbers[:, columns]
        try:
            return self.rows[:, columns].astype(np.float64)
        except ValueError:
            if len(columns) > 1:
                return np.hstack([self.numbers([column]) for column in columns])
            return np.array([[self.number(row, columns[0])] for row in range(len(self.rows))])

    def complete(self, column: int) -> np.ndarray:
        """A column of numbers that every row must have."""
        values = self.numbers([column])[:, 0]
        self.refuse(~np.isfinite(values), column, "the value is missing")
        return values

    def number(self, row: int, column: int) -> float:
        text = self.rows[row, column].strip()
        if text.lower() in NO_VALUE:
            return np.nan
        if "," in text and NUMBER.fullmatch(text) and not self._has_decimal_commas:
            raise self.error(row, column, f"the comma in {text!r} could mark decimals or thousands; write 1234.5")
        try:
            return float(text.replace(",", ".").replace("−", "-"))
        except ValueError:
            raise self.error(row, column, f"{text[:40]!r} is not a number") from None

    def error(self, row: int, column: int, cause: str) -> InputError:
        return InputError(f"{self.origin}: line {self.lines[row]}, column {self.name(column)}: {cause}")

    def refuse(self, wrong: np.ndarray, column: int, cause: str) -> None:
        """Raises for the first row that is `wrong`, if any is."""
        if wrong.any():
            raise self.error(int(wrong.argmax()), column, cause.format(cell=self.rows[wrong.argmax(), column].strip()))

    @cached_property
    def _all_numbers(self) -> np.ndarray | None:
        """Most tables hold nothing else, and are then converted once, however often their columns are looked at."""
        try:
            return self.rows.astype(np.float64)
        except ValueError:
            return None

    @cached_property
    def _has_decimal_commas(self) -> bool:
        numbers = list(filter(NUMBER.fullmatch, filled(self.rows.flat)))
        no_points = not any("." in number for number in numbers)
        return no_points and any("," in number and not _COULD_BE_THOUSANDS.fullmatch(number) for number in numbers)


def read_table(source: Source, *, head_only: bool = False, head_rows: int = _HEAD_ROWS) -> Table:
    """With `head_only`, just the first rows, which are enough to tell what the table is."""
    with blaming(source, csv.Error):
        rows, lines, empty_lines = _split(_read_lines(source, head_only), head_rows if head_only else None)
    header = find_header(rows) if rows else None
    if header is None or header.end == len(rows):
        raise InputError(f"{source}: has no rows of data")
    names, first_line, rows, lines = header.names, lines[header.start], rows[header.end :], lines[header.end :]
    points = _points(rows)
    if names and points and len(names) == len(rows[0]) - 1 and len(names) not in points:
        names = [*names, ""]
    width = _width(names, rows)
    if set(map(len, rows)) != {width}:
        for row, line in zip(rows, lines, strict=True):
            if len(row) < width or any(map(str.strip, row[width:])):
                raise InputError(
                    f"{source}: line {line} is {len(row)} wide, but line {first_line} has {width} fields. "
                    "Is the file cut short, or is there a title or a note beside the table?"
                )
        rows = [row[:width] for row in rows]
    has_empty_rows = any(first_line < line < lines[-1] for line in empty_lines)
    cells = np.fromiter(itertools.chain.from_iterable(rows), object, len(rows) * width).reshape(-1, width)
    names = names and names[:width]
    table = Table(str(source), names, cells, np.array(lines), has_empty_rows, header.rate, header.unit)
    return _with_axes(table, points) if points else table


def _read_lines(source: Source, head_only: bool) -> list[str]:
    content = source.read_bytes(_HEAD_BYTES if head_only else MAX_FILE_BYTES)
    if head_only and len(content) == _HEAD_BYTES:
        content = b"".join(content.splitlines(keepends=True)[:-1]) or content
    with blaming(source, UnicodeDecodeError, what="not UTF-8 text; save it as CSV in UTF-8"):
        text = content.decode("utf-8-sig")
    if "\0" in text:
        raise InputError(f"{source}: not UTF-8 text; save it as CSV in UTF-8")
    if not text.strip():
        raise InputError(f"{source}: the file is empty")
    if len(text) > _MAX_CELLS and text.count("\n") + max(map(text.count, "\t;|,\r ")) > _MAX_CELLS:
        raise InputError(f"{source}: has more cells than the limit of {_MAX_CELLS:,}")
    return io.StringIO(text, newline=None).readlines()


def _delimiter(sample: list[str]) -> str:
    """The one that gives most of the rows the same width. Commas come last: they may be decimal marks."""

    def agreement(delimiter: str) -> int:
        rows = csv.reader((line for line in sample if delimiter in line), delimiter=delimiter)
        return max(Counter(len(row) for row in rows if any(map(str.strip, row[1:])) or row[2:]).values(), default=0)

    text = "".join(sample)
    present = [delimiter for delimiter in "\t;|," if delimiter in text] or [","]
    if len(present) == 1 and present[0] in sample[-1]:
        return present[0]
    counts = {delimiter: agreement(delimiter) for delimiter in present}
    best = max(counts, key=counts.__getitem__)
    return best if 2 * counts[best] >= len(sample) or not NUMBER.match(sample[-1].strip()) else " "


def _split(lines: list[str], enough: int | None) -> tuple[list[Row], list[int], list[int]]:
    """The rows that hold anything, their lines, and the lines of the rows of empty cells."""
    head = list(itertools.islice(filter(str.strip, lines), LONGEST_PREAMBLE + _HEAD_ROWS))
    delimiter = _delimiter(head[:4] + head[4:][-16:])
    numbers: Sequence[int] = range(1, len(lines) + 1)
    if delimiter == "," and 2 * sum(line.rstrip().endswith(";") for line in head[-9:]) > len(head[-9:]):
        # A semicolon ends each row, and a line may hold several.
        numbers = [number for number, line in enumerate(lines, 1) for _ in range(line.count(";") + 1)]
        lines = [row for line in lines for row in line.split(";")]
    if not enough and delimiter != " ":  # most files have a row on every line, and need no closer look
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        if len(rows) == len(lines) and all(rows) and all(map(str.strip, map(operator.itemgetter(0), rows))):
            return rows, list(numbers), []
    rows, row_lines, empty_lines = [], [], []
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader if delimiter != " " else ([cell for cell in row if cell and cell != "#"] for row in reader):
        if row and (row[0].strip() or any(map(str.strip, row))):
            rows.append(row)
            row_lines.append(numbers[reader.line_num - 1])
            # A preamble's rows are narrow, or comments.
            if enough and len(rows) >= enough + LONGEST_PREAMBLE * (len(row) < 3 or row[0].startswith(COMMENT)):
                break
        elif len(row) > 1:
            empty_lines.append(reader.line_num)
    return rows, row_lines, empty_lines


def _width(names: list[str] | None, rows: list[Row]) -> int:
    """Without the empty cell that follows a delimiter at the end of each line."""
    width = len(names or rows[0])
    if names:
        while width > len(rows[0]) and not names[width - 1]:
            width -= 1
    elif width > 1 and not any("".join(row[width - 1 :]).strip() for row in rows):
        width -= any("".join(row[width - 2 :]).strip() for row in rows)
    return width


def _points(rows: list[Row]) -> dict[int, int]:
    """If most cells hold a point, as "0.1 0.2 0.3" or "[0.1, 0.2]", the columns that do and their sizes."""
    cells = [cell.strip() for cell in rows[0]]
    if not _POINT.fullmatch(cells[len(cells) // 2]) or all(
        map(_SPACED_THOUSANDS.fullmatch, filter(_POINT.fullmatch, cells))
    ):
        return {}
    points = {column: len(_parts(cell)) for column, cell in enumerate(cells) if _POINT.fullmatch(cell)}
    return points if 2 * len(points) >= len(cells) else {}


def _parts(point: str) -> list[str]:
    return point.strip("[]() ").replace(",", " ").split()


def _with_axes(table: Table, points: dict[int, int]) -> Table:
    """The table with a column for each number of a point."""
    names, blocks = [], []
    for column, name in enumerate(table.header or [""] * table.width):
        size = points.get(column)
        names += [f"{name} {axis}" for axis in "xyzc"[:size]] if size else [name]
        if size:
            parts = [_parts(cell) if any(filled([cell])) else [""] * size for cell in table.rows[:, column]]
            table.refuse(np.array([len(part) != size for part in parts]), column, f"{{cell!r}} is not {size} numbers")
        blocks.append(np.array(parts, object) if size else table.rows[:, [column]])
    return replace(table, header=table.header and names, rows=np.hstack(blocks), made_up_axes=True)
