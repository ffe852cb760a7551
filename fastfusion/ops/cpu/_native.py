"""Calls the kernels in `csrc/ops/`, which take addresses and so need no PyTorch to build."""

import ctypes
import mmap
import struct
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

_MOST_AXES = 6
# As `struct Tensor` in tensor.h, for each number of axes.
_PACKERS = [struct.Struct("Pq" + f"{axes}q{8 * (_MOST_AXES - axes)}x" * 2).pack for axes in range(_MOST_AXES + 1)]
_IS_BFLOAT16 = {torch.bfloat16: 1, torch.float32: 0, torch.bool: 0, torch.uint8: 0}
_HUGE_FROM = 4 << 20  # bytes, as in NumPy
_BUILDS = {"AVX512": "avx512", "AVX2": "avx2"}


@cache
def library() -> ctypes.CDLL:
    """The build for the instruction set that PyTorch uses, which the variable ATEN_CPU_CAPABILITY can lower."""
    spec = find_spec(f"{__package__}._{_BUILDS.get(torch.backends.cpu.get_cpu_capability(), 'portable')}")
    if spec is None:
        raise ImportError("fastfusion's CPU kernels are not built; run `python setup.py build_ext --inplace`")
    return ctypes.CDLL(spec.origin)


@cache
def _kernel(name: str) -> Callable[..., bool]:
    return ctypes.CFUNCTYPE(ctypes.c_bool)((name, library()))


@cache
def _pool(threads: int) -> bytes:
    """As `struct Pool` in parallel.h. A PyTorch without OpenMP leaves one thread."""
    fork = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)  # looks in the libraries that it loaded
    return struct.pack("Pq", *((ctypes.cast(fork, ctypes.c_void_p).value, threads) if fork else (0, 1)))


def _passed(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, Tensor):
        if (is_bfloat16 := _IS_BFLOAT16.get(value.dtype)) is None:  # as from a saved-tensor hook that compresses
            raise TypeError(f"the CPU kernels take float32 and bfloat16, but a tensor came back as {value.dtype}")
        sizes, strides = value.shape[:_MOST_AXES], value.stride()[:_MOST_AXES]
        return _PACKERS[len(strides)](value.data_ptr(), is_bfloat16, *sizes, *strides)
    if isinstance(value, list):
        return struct.pack(f"{len(value)}q", *value)
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value)


def run(kernel: str, *arguments: Tensor | list[int] | float | None) -> None:
    """No shape is checked here. A float is passed as a double, and an int or a bool as an `Index`."""
    if not _kernel(kernel)(_pool(torch.get_num_threads()), *map(_passed, arguments)):
        raise MemoryError(f"{kernel} ran out of memory")


def in_huge_pages(*results: Tensor) -> None:
    """For dense tensors that are yet to be written. Faulting in small pages can take longer than a kernel does."""
    for x in results:
        if x.nbytes >= _HUGE_FROM and hasattr(mmap, "MADV_HUGEPAGE"):
            skipped = -x.data_ptr() % mmap.PAGESIZE
            _madvise()(x.data_ptr() + skipped, x.nbytes - skipped - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


@cache
def _madvise() -> Callable[[int, int, int], int]:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def floats(x: Tensor | None) -> Any:
    """A small tensor, such as a weight, in the form in which the kernels index it."""
    return x if x is None or (x.dtype == torch.float32 and x.is_contiguous()) else x.float().contiguous()


def with_whole_rows(x: Tensor) -> Tensor:
    """With its last axis contiguous, so that it loads in vectors."""
    return x if x.stride(-1) == 1 else x.contiguous()
