"""Which kernels serve a shape, and their launch settings. Those for Hopper were timed on an H100."""

from functools import lru_cache
from typing import Any, NamedTuple

from fastfusion.kernels.launch import Gpu, ceil_div, power_of_two

RESIDENT_BYTES = 10  # of shared memory, at most, for each element of k in the resident backward kernel


class Plan(NamedTuple):
    kind: str  # the module that holds the kernels
    forward: dict[str, Any]
    backward: dict[str, Any]
    keys_backward: dict[str, Any] | None = None  # the streamed kernels' second launch, where it differs


def _blocks(block: int, chunk: int, warps: int, stages: int, **more: int) -> dict[str, Any]:
    return {"BLOCK": block, "CHUNK": chunk, "num_warps": warps, "num_stages": stages, **more}


def _single_tile(length: int, width: int, float32: bool) -> Plan:
    tile = max(power_of_two(length), 16)
    warps = tile // 16 * (2 if float32 and width > 32 else 1)
    settings = {"TILE": tile, "SHARED": length <= 8, "num_warps": warps}
    return Plan("single_tile", settings, settings | {"PERSISTENT": tile == 128, "num_stages": 2})


def _resident(span: int, width: int, gpu: Gpu) -> Plan:
    chunk = 128 if span > 96 and gpu.capability == 90 else 64
    stages = 2 if gpu.capability == 90 else 1
    # Two warps pad 150 rows to 160 and not 192, but only narrow heads leave them the registers.
    block, warps = (32, 2) if width == 16 else (64, 4)
    forward = _blocks(block, chunk, warps, stages, SPAN=span)
    return Plan("resident", forward, forward if width < 64 or span <= 128 else forward | {"num_stages": 1})


def _streamed(length: int, width: int, float32: bool, gpu: Gpu) -> Plan:
    if float32:
        small = _blocks(32, 32, 4, 1) if width > 64 else _blocks(32, 32, 2, 2)
        return Plan("streamed", small, small)
    if width > 64:
        if gpu.capability == 90 and length > 512:
            return Plan("streamed", _blocks(128, 64, 8, 3), _blocks(128, 64, 8, 3))
        return Plan("streamed", _blocks(64, 64, 4, 2), _blocks(64, 32, 4, 3 if gpu.capability == 90 else 2))
    settings = _blocks(64, 32 if length <= 256 else 64, 4, 3)
    return Plan("streamed", settings, settings)


@lru_cache(maxsize=4096)
def plan(queries: int, keys: int, width: int, float32: bool, gpu: Gpu) -> Plan:
    """`width` is the padded head size."""
    length = max(queries, keys)
    fills_large_tile = 96 < length <= 128 and width <= 64 and gpu.capability == 90
    if length <= 32 or (not float32 and (length <= 64 or fills_large_tile)):
        return _single_tile(length, width, float32)
    span = ceil_div(keys, 32) * 32
    fits = span <= 160 and width <= 64 and RESIDENT_BYTES * span * width <= gpu.shared_memory
    if not float32 and fits and span == ceil_div(queries, 32) * 32:
        return _resident(span, width, gpu)
    return _streamed(length, width, float32, gpu)
