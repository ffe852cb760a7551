"""Which kernels serve a shape, and their launch settings. Those for Hopper were timed on an H100."""

from typing import Any, NamedTuple

from fastfusion.kernels.runtime.launch import Gpu, ceil_div, power_of_two
from fastfusion.kernels.runtime.tuned import Choices, rule, tuned

RESIDENT_BYTES = 10  # of shared memory, at most, for each element of k in the resident backward kernel
PAIRWISE = "pairwise"  # the variant that loads a number for each score
_WARPS = {"num_warps": (1, 2, 4, 8)}
_BLOCKS = {"BLOCK": (32, 64, 128), "CHUNK": (32, 64, 128), **_WARPS, "num_stages": (1, 2, 3, 4)}
CHOICES: dict[str, Choices] = {"single_tile": _WARPS, "resident": _BLOCKS, "streamed": _BLOCKS}


class Plan(NamedTuple):
    kind: str  # the module that holds the kernels
    forward: dict[str, Any]
    backward: dict[str, Any]
    backward_kind: str | None = None  # where it differs


def _blocks(block: int, chunk: int, warps: int, stages: int, **more: int) -> dict[str, Any]:
    return {"BLOCK": block, "CHUNK": chunk, "num_warps": warps, "num_stages": stages, **more}


def _single_tile(length: int, width: int, float32: bool) -> Plan:
    tile = max(power_of_two(length), 16)
    warps = tile // 16 * (max(width // 32, 1) if float32 else 1)  # exact float32 products spill with fewer
    settings = {"TILE": tile, "SHARED": length <= 8, "num_warps": warps}
    return Plan("single_tile", settings, settings)


def _resident(span: int, width: int, gpu: Gpu) -> Plan:
    # Two warps pad 150 rows to 160 and not 192, but only narrow heads leave them the registers.
    block, warps = (32, 2) if width == 16 else (64, 4)
    if gpu.capability != 90:
        settings = _blocks(block, 64, warps, 1, SPAN=span)
        return Plan("resident", settings, settings)
    chunk = 128 if span > 96 else 64
    stages = {16: (3, 3), 32: (3, 2), 64: (2, {96: 2, 128: 3, 160: 1}[span])}[width]
    forward, backward = (_blocks(block, chunk, warps, count, SPAN=span) for count in stages)
    if (span, width) == (128, 64):  # one full tile is faster forward, but backward it leaves room for no second program
        return _single_tile(span, width, False)._replace(backward=backward, backward_kind="resident")
    return Plan("resident", forward, backward)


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


def _shipped(queries: int, keys: int, width: int, float32: bool, gpu: Gpu) -> Plan:
    length = max(queries, keys)
    if length <= (32 if float32 else 64):
        return _single_tile(length, width, float32)
    span = ceil_div(keys, 32) * 32
    fits = span <= 160 and width <= 64 and RESIDENT_BYTES * span * width <= gpu.shared_memory
    if not float32 and fits and span == ceil_div(queries, 32) * 32:
        return _resident(span, width, gpu)
    return _streamed(length, width, float32, gpu)


@rule
def plan(queries: int, keys: int, width: int, float32: bool, gpu: Gpu, *variant: object) -> Plan:
    """`width` is the padded head size. `variant` is whatever else makes a call's kernels differ from another's."""
    kind, forward, backward, backward_kind = shipped = _shipped(queries, keys, width, float32, gpu)
    if PAIRWISE in variant:  # there is no shared memory left in which to fetch such tiles ahead
        forward, backward = (x | {"num_stages": 1} for x in (forward, backward))
    call = f"{queries} queries, {keys} keys, {' '.join(map(str, variant))}"
    if float32:  # both passes must sum a score in the same order
        forward = backward = tuned(f"attention: {call}", forward, CHOICES[kind], gpu)
    else:
        forward = tuned(f"attention forward: {call}", forward, CHOICES[kind], gpu)
        backward = tuned(f"attention backward: {call}", backward, CHOICES[backward_kind or kind], gpu)
    if kind == "streamed":  # see `streamed_key_gradients`
        backward = backward | {"CHUNK": min(backward["CHUNK"], backward["BLOCK"])}
        forward = backward if float32 else forward
    return shipped._replace(forward=forward, backward=backward)
