"""NumPy's .npy format, read without trusting its header."""

import io
import math
import tokenize
from dataclasses import dataclass
from typing import IO

import numpy as np

from fastfusion.data.core.limits import check_size
from fastfusion.data.core.recording import Recording, user_array
from fastfusion.data.core.sources import Source
from fastfusion.data.formats.format import FileFormat, Hints
from fastfusion.data.formats.signals import Signal
from fastfusion.data.formats.tables.flat_rows import NARROWEST_SKELETON, unflatten
from fastfusion.errors import InputError
from fastfusion.files import blaming


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(origin: object, file: IO[bytes]) -> Header:
    with blaming(origin, ValueError, TypeError, SyntaxError, tokenize.TokenError, what="not a readable .npy array"):
        major, _ = np.lib.format.read_magic(file)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        header = Header(*read(file))
    if header.dtype.kind not in "fiub" or min(header.shape, default=0) < 0:
        raise InputError(f"{origin}: holds {header.dtype} {list(header.shape)}, not an array of real numbers")
    return header


def read_values(origin: object, file: IO[bytes], header: Header) -> np.ndarray:
    check_size(origin, header.nbytes)
    with blaming(origin, ValueError):
        content = file.read(header.nbytes)
        if len(content) < header.nbytes:
            raise InputError(f"{origin}: the file is cut short of the {list(header.shape)} values that it announces")
        return np.frombuffer(content, header.dtype).reshape(header.shape, order="F" if header.fortran_order else "C")


def _read_array(source: Source) -> np.ndarray:
    file = io.BytesIO(source.read_bytes())
    return read_values(source, file, read_header(source, file))


def _read_skeleton(source: Source, hints: Hints) -> Recording:
    origin, array = str(source), _read_array(source)
    return user_array(origin, unflatten(origin, array, hints.layout, hints.channels) if array.ndim == 2 else array)


def _sniff_modality(source: Source) -> str:
    with source.open() as file:
        shape = read_header(source, file).shape
    return "inertial" if len(shape) == 2 and shape[1] < NARROWEST_SKELETON else "skeleton"


def _read_inertial(source: Source, _hints: Hints) -> list[Signal]:
    return [Signal(str(source), _read_array(source))]


FORMAT = FileFormat((".npy",), _read_skeleton, _read_inertial, sniff_modality=_sniff_modality)
