"""Hands a kernel all its compile-time settings as one argument."""

from functools import lru_cache
from typing import Any

import triton.language as tl


@lru_cache(maxsize=None, typed=True)
def constants(settings: Any) -> Any:
    """A named tuple with each field wrapped, as Triton does not accept a bare field inside a shape."""
    return type(settings)(*map(tl.constexpr, settings))
