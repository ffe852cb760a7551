"""PTX's types. A register holds unsigned bits, and each instruction says which type to read them as."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

UNSIGNED = {1: np.bool_, 8: np.uint8, 16: np.uint16, 32: np.uint32, 64: np.uint64}


class Type(NamedTuple):
    name: str
    bits: int
    decode: Callable[[np.ndarray], np.ndarray]
    encode: Callable[[np.ndarray], np.ndarray]

    @property
    def floating(self):
        return "f" in self.name

    @property
    def signed(self):
        return self.name[0] == "s"


def _native(name, dtype):
    bits = 8 * np.dtype(dtype).itemsize
    return Type(name, bits, lambda x: x.view(dtype), lambda x: x.astype(dtype, copy=False).view(UNSIGNED[bits]))


def _decode_bfloat16(x):
    return (x.astype(np.uint32) << 16).view(np.float32)


def _encode_bfloat16(x):
    """To the nearest, and ties to even."""
    bits = x.astype(np.float32, copy=False).view(np.uint32)
    return np.where(np.isnan(x), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def split(x, bits):
    """The narrower values packed in each element, along a new last axis and lowest first."""
    return x[..., None].view(UNSIGNED[bits])


def join(x):
    """The inverse of `split`."""
    return np.ascontiguousarray(x).view(UNSIGNED[8 * x.itemsize * x.shape[-1]])[..., 0]


def _pair(half):
    return Type(f"{half.name}x2", 32, lambda x: half.decode(split(x, 16)), lambda x: join(half.encode(x)))


_TF32_BITS = np.uint32(0xFFFFE000)
_F16 = _native("f16", np.float16)._replace(decode=lambda x: x.view(np.float16).astype(np.float32))
_BF16 = Type("bf16", 16, _decode_bfloat16, _encode_bfloat16)
# Tensor cores drop the low bits; only `cvt.rna` rounds them, with ties away from zero.
_TF32 = Type("tf32", 32, lambda x: (x & _TF32_BITS).view(np.float32), lambda x: x.view(np.uint32) + 0x1000 & _TF32_BITS)

TYPES = {
    type.name: type
    for type in (
        Type("pred", 1, np.asarray, partial(np.asarray, dtype=bool)),
        *(_native(f"{kind}{bits}", f"uint{bits}") for kind in "bu" for bits in (8, 16, 32, 64)),
        *(_native(f"s{bits}", f"int{bits}") for bits in (8, 16, 32, 64)),
        *(_native(f"f{bits}", f"float{bits}") for bits in (32, 64)),
        *(_F16, _BF16, _pair(_F16), _pair(_BF16), _TF32),
    )
}


def literal(text, bits):
    """An integer, or a float given by its bits (0f3F800000), as a register of that width would hold it."""
    value = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
    return np.array([[value % (1 << bits)]], UNSIGNED[bits])


def resize(x, bits, signed=False):
    """Bits moved to a register of another width."""
    if 8 * x.itemsize == bits or bits == 1:
        return x
    return (x.view(f"int{8 * x.itemsize}") if signed else x).astype(UNSIGNED[bits])


def flush(x):
    """Subnormal numbers become zero, as `.ftz` asks."""
    return x * (np.abs(x) >= np.finfo(np.float32).tiny)
