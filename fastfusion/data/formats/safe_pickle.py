"""Unpickling arrays and plain containers, and nothing else.

No callable that a pickle names is ever imported. Even NumPy's own are replaced, because they trust the shapes and
type flags that they are given.
"""

import mmap
import pickle
import re
import struct
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fastfusion.errors import InputError
from fastfusion.files import blaming


class _Type:
    def __init__(self, code: str, *_flags: object) -> None:
        if not re.fullmatch(r"[fiubU][0-9]{1,4}", code):
            raise pickle.UnpicklingError(f"it holds arrays of type {code!r}, not of numbers or text")
        self.dtype = np.dtype(code)

    def restore(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """A pickle makes an empty array first and fills it in afterwards, so a holder stands in its place."""

    def __init__(self, *_ignored: object) -> None:
        self.values: np.ndarray | None = None

    def restore(self, state: tuple[Any, ...]) -> None:
        shape, kind, fortran_order, content = state[-4:]
        self.values = _from_buffer(content, kind, shape, "F" if fortran_order else "C")


def _from_buffer(content: bytes, kind: _Type, shape: tuple[int, ...], order: Any, axes: Any = None) -> np.ndarray:
    flat = np.frombuffer(content, kind.dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


_STAND_INS: dict[tuple[str, str], object] = {
    ("numpy", "dtype"): _Type,
    ("numpy", "ndarray"): None,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): lambda kind, content: np.frombuffer(content, kind.dtype).item(),
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("collections", "OrderedDict"): lambda pairs=(): dict(pairs),
    ("collections", "defaultdict"): lambda _factory=None: {},
    ("builtins", "list"): None,  # as a defaultdict's factory
    ("builtins", "set"): lambda items=(): set(items),
    # How protocol 2 writes bytes.
    ("builtins", "bytes"): lambda: b"",
    ("_codecs", "encode"): lambda text, _encoding: str.encode(text, "latin-1"),
}


class _Unpickler(pickle._Unpickler):
    """The Python unpickler, since the C one allocates whatever a length or a memo index claims."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    read: Any

    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins"), name)
        if key not in _STAND_INS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays and plain containers are read")
        return _STAND_INS[key]

    def get_extension(self, code: int) -> None:
        raise pickle.UnpicklingError(
            "it asks for a registered extension, and only arrays and plain containers are read"
        )

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if type(target) not in (_Type, _Array):
            raise pickle.UnpicklingError("it sets the attributes of something that is not an array")
        target.restore(state)

    def _bytearray(self) -> None:
        (size,) = struct.unpack("<q", self.read(8))
        self.stack.append(self.read(max(size, 0)))

    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray


def load(path: Path) -> Any:
    """The pickle's contents. Pass anything that may be an array through `unwrapped`."""
    # Reads from a mapping stop at the end of the file, whatever length is asked for.
    with (
        blaming(path, Exception, what="the pickle is refused"),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        try:
            return _Unpickler(content, encoding="latin-1").load()
        except (KeyError, IndexError, EOFError, struct.error) as error:
            raise InputError(f"{path}: the file is cut short, or is not a pickle") from error


def unwrapped(value: Any) -> Any:
    return value.values if isinstance(value, _Array) else value
