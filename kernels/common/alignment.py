"""Tells the compiler of a size's factors. It notices only multiples of 16, and loads anything else one by one."""

from math import gcd

import triton
import triton.language as tl


def alignment(*sizes: int) -> int:
    """The longest vector, up to 8 elements, that divides all of `sizes`; or 1 if the compiler needs no telling.

    So the sizes must not be in a kernel's `do_not_specialize`.
    """
    return 1 if gcd(16, *sizes) == 16 else gcd(8, *sizes)


@triton.jit
def aligned(size: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """`size`, a multiple of `ALIGN`. Unlike `tl.multiple_of`, this also works on a kernel's own arguments."""
    return size // ALIGN * ALIGN
