"""The sizes past which input is refused. Each is checked before the memory is allocated."""

import math

from fastfusion.errors import InputError

MAX_FILE_BYTES = 512 << 20  # one clip or recording, on disk or as an array
MAX_TAR_BYTES = 2 << 30  # unpacked; a tar has no index, so it is held in memory
MAX_FRAMES = 1_000_000
MAX_BODIES = 64  # in one frame of a file
MAX_PERSONS = 8  # kept for the model


def check_size(name: object, size: int, limit: int = MAX_FILE_BYTES) -> None:
    if size > limit:
        raise InputError(f"{name}: {size >> 20:,} MiB is over the limit of {limit >> 20:,} MiB")


def check_shape(name: object, shape: tuple[int, ...]) -> None:
    """Checks the shape [P,T,V,C] of a float32 recording."""
    if shape[0] > MAX_BODIES:
        raise InputError(f"{name}: {shape[0]:,} bodies are over the limit of {MAX_BODIES}")
    if shape[1] > MAX_FRAMES:
        raise InputError(f"{name}: {shape[1]:,} frames are over the limit of {MAX_FRAMES:,}")
    check_size(name, 4 * math.prod(shape))
