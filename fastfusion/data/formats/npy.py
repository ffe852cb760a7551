"""NumPy's .npy format, read without trusting its header."""

import dataclasses
import io
import math
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import IO

import numpy as np

from fastfusion.data.core.limits import check_size
from fastfusion.data.core.sources import Source
from fastfusion.errors import InputError
from fastfusion.files import blaming

_LONGEST_HEADER = 1 << 16


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(origin: object, file: IO[bytes], kinds: str = "fiub") -> Header:
    with blaming(origin, ValueError, TypeError, SyntaxError, tokenize.TokenError, what="not a readable .npy array"):
        major, _ = np.lib.format.read_magic(file)
        length = file.read(2 if major == 1 else 4)
        header = _parse_header(major, length + file.read(min(int.from_bytes(length, "little"), _LONGEST_HEADER)))
    if header.dtype.kind not in kinds or min(header.shape, default=0) < 0:
        raise InputError(f"{origin}: holds {header.dtype} {list(header.shape)}, not an array of real numbers")
    return header


@lru_cache(maxsize=1024)
def _parse_header(major: int, content: bytes) -> Header:
    """Parsing takes longer than reading a clip's values, and many clips have the same header."""
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    return Header(*read(io.BytesIO(content)))


def read_values(origin: object, file: IO[bytes], header: Header) -> np.ndarray:
    check_size(origin, header.nbytes)
    with blaming(origin, ValueError):
        content = file.read(header.nbytes)
        if len(content) < header.nbytes:
            raise InputError(f"{origin}: the file is cut short of the {list(header.shape)} values that it announces")
        return np.frombuffer(content, header.dtype).reshape(header.shape, order="F" if header.fortran_order else "C")


def read_array(source: Source, kinds: str = "fiub") -> np.ndarray:
    file = io.BytesIO(source.read_bytes())
    return read_values(source, file, read_header(source, file, kinds))


def read_labels(source: Source) -> np.ndarray:
    """One whole number or name for each clip, from a column of those or from one-hot rows."""
    labels = read_array(source, "fiubSU")
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.dtype.kind in "SU":
        if labels.ndim == 1:
            with blaming(source, ValueError):
                return labels.astype(str)
    elif labels.ndim == 1 and (np.abs(labels.astype(np.float64)) < 1e15).all() and (labels % 1 == 0).all():
        return labels.astype(np.int64)
    elif labels.ndim == 2 and labels.size and ((labels == 1).sum(1) == 1).all() and ((labels != 0).sum(1) == 1).all():
        return labels.argmax(1)
    raise InputError(f"{source}: labels must be one-hot rows, class numbers or names")


class Rows:
    """The items of an array's first axis, read one at a time from an open file. `shape` is that of each."""

    def __init__(self, source: Source, file: IO[bytes]) -> None:
        self.source, self._file, self._header = source, file, read_header(source, file)
        self.shape, self._start = self._header.shape[1:], file.tell()
        if not self._header.shape or not self._header.nbytes:
            raise InputError(f"{source}: an array of {list(self._header.shape)} holds no clips")
        if self._start + self._header.nbytes > source.size():
            raise InputError(f"{source}: is cut short of the {list(self._header.shape)} values that it announces")

    def __len__(self) -> int:
        return self._header.shape[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: int) -> np.ndarray:
        if self._header.fortran_order:
            return self._whole[number]
        row = dataclasses.replace(self._header, shape=self.shape)
        with blaming(self.source):
            self._file.seek(self._start + number * row.nbytes)
        return read_values(self.source, self._file, row)

    @cached_property
    def _whole(self) -> np.ndarray:
        return read_array(self.source)
