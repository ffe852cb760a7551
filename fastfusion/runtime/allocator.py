"""glibc's allocator hands freed memory back to the system, so that each step on a CPU must fault it in again."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h


def is_adjustable() -> bool:
    return platform.libc_ver()[0] == "glibc"


def keep_freed_memory(*, without_limit: bool = False) -> None:
    """Keeps up to 1 GiB, in blocks of under 32 MiB. This holds for good, so only a process of our own may ask it."""
    limited = {_M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 1 << 30}
    settings = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1} if without_limit else limited
    for setting in settings.items() if is_adjustable() else ():
        ctypes.CDLL(None).mallopt(*setting)
