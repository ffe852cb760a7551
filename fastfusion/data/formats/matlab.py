"""MATLAB's level 5 files, in which UTD-MHAD holds a skeleton as d_skel or inertial data as d_iner.

`scipy.io.loadmat` would do, but a damaged type code crashes its process, and a damaged file must give a message.
"""

import struct
import zlib
from collections.abc import Iterator

import numpy as np

from fastfusion.data.core.limits import MAX_FILE_BYTES, check_size
from fastfusion.data.core.recording import Recording, skeleton_recording
from fastfusion.data.core.sources import Source
from fastfusion.data.formats.format import FileFormat, Hints
from fastfusion.data.formats.signals import Signal
from fastfusion.errors import InputError
from fastfusion.files import blaming

_HEADER_BYTES, _MATRIX, _COMPRESSED = 128, 14, 15
_NUMERIC_CLASSES, _COMPLEX = range(6, 16), 0x800
_TYPES = {1: "i1", 2: "u1", 3: "<i2", 4: "<u2", 5: "<i4", 6: "<u4", 7: "<f4", 9: "<f8", 12: "<i8", 13: "<u8"}
_KINECT20_ORDER = [3, 2, 1, 0, *range(4, 20)]  # the files run from the head down


def _elements(content: memoryview) -> Iterator[tuple[int, memoryview]]:
    while content:
        kind, size = struct.unpack_from("<II", content)
        # An element of up to four bytes packs its size and itself into its tag.
        start, kind, size = (4, kind & 0xFFFF, kind >> 16) if kind >> 16 else (8, kind, size)
        if start + size > len(content):
            raise ValueError("it is cut short")
        yield kind, content[start : start + size]
        content = content[start + size + (0 if kind == _COMPRESSED else -(start + size) % 8) :]


def _matrices(source: Source, content: memoryview) -> Iterator[memoryview]:
    inflated = 0
    for kind, body in _elements(content):
        if kind == _COMPRESSED:
            stream = zlib.decompressobj()
            element = stream.decompress(body, MAX_FILE_BYTES + 1 - inflated)
            check_size(source, inflated := inflated + len(element))
            if not stream.eof:
                raise ValueError("it is cut short")
            kind, body = next(_elements(memoryview(element)), (0, body))
        if kind == _MATRIX:
            yield body


def read_variable(source: Source, *names: str) -> np.ndarray:
    """The first array that has one of these names."""
    content = memoryview(source.read_bytes())
    with blaming(source, ValueError, struct.error, what="not a readable MATLAB file"):
        if content[_HEADER_BYTES - 4 : _HEADER_BYTES] != b"\x00\x01IM":
            raise ValueError("only the formats of save -v6 and -v7 are read")
        for matrix in _matrices(source, content[_HEADER_BYTES:]):
            parts = _elements(matrix)
            (_, flags), (_, shape), (_, own_name), (kind, values) = (next(parts, (0, b"")) for _ in range(4))
            (attributes,) = struct.unpack_from("<I", flags)
            real = attributes & 0xFF in _NUMERIC_CLASSES and not attributes & _COMPLEX and kind in _TYPES
            if bytes(own_name).decode("latin-1") in names and real:
                return np.frombuffer(values, _TYPES[kind]).reshape(np.frombuffer(shape, "<u4").tolist(), order="F")
    raise InputError(f"{source}: has no array of real numbers named {' or '.join(names)}")


def _read_skeleton(source: Source, _hints: Hints) -> Recording:
    joints = np.atleast_3d(read_variable(source, "d_skel"))  # MATLAB drops a last axis of one frame
    if joints.shape[:2] != (20, 3) or joints.ndim != 3:
        raise InputError(f"{source}: d_skel must be [20, 3, frames], not {list(joints.shape)}")
    return skeleton_recording(str(source), joints.transpose(2, 0, 1)[:, _KINECT20_ORDER], "xyz")


def _sniff_modality(source: Source) -> str:
    return "skeleton" if read_variable(source, "d_skel", "d_iner").shape[:2] == (20, 3) else "inertial"


FORMAT = FileFormat(
    (".mat",),
    _read_skeleton,
    lambda source, hints: [Signal.of_array(str(source), read_variable(source, "d_iner"), hints.sensor_columns)],
    sniff_modality=_sniff_modality,
)
