"""The one way in which kernels are launched, and the facts that launch settings depend on."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

launches: Counter[str] = Counter()
"""Launches so far by kernel name: the proof, for tests and `verify`, that a call took the kernels."""


class Gpu(NamedTuple):
    capability: int
    multiprocessors: int
    shared_memory: int  # bytes that one program may use
    name: str = "Triton's interpreter"


assumed_gpu = Gpu(90, 132, 227 * 1024)
"""Whose settings CPU tensors get, in the interpreter and in offline compiles."""


@cache
def _describe(device: int) -> Gpu:
    facts: Any = torch.cuda.get_device_properties(device)
    capability = facts.major * 10 + facts.minor
    return Gpu(capability, facts.multi_processor_count, facts.shared_memory_per_block_optin, facts.name)


def gpu(x: Tensor) -> Gpu:
    """The GPU that holds x."""
    return _describe(x.get_device()) if x.is_cuda else assumed_gpu


def dot_precision(x: Tensor) -> str:
    """`input_precision` for `tl.dot` on x: TF32 only where torch's own setting allows it."""
    return "tf32" if x.dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def ceil_div(a: int, b: int) -> int:
    # triton.cdiv and triton.next_power_of_2 cost microseconds a call on the host.
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


class Launch(NamedTuple):
    name: str
    binary: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]  # one for each parameter of the kernel


class Recording(NamedTuple):
    launches: list[Launch]
    scratch: list[Tensor]


class _Recorder(threading.local):
    made: Recording | None = None


_recording = _Recorder()


@contextmanager
def recording() -> Iterator[Recording]:
    """Collects this thread's launches and scratch buffers."""
    _recording.made = made = Recording([], [])
    try:
        yield made
    finally:
        _recording.made = None


def is_recording() -> bool:
    return _recording.made is not None


def scratch(buffer: Tensor) -> Tensor:
    """Marks a new, empty tensor that only kernels will touch, so that a replay may allocate one like it."""
    if _recording.made is not None:
        _recording.made.scratch.append(buffer)
    return buffer


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *arguments: Any, **settings: Any) -> None:
    """Run `kernel` on the current stream of its first argument's device. An empty grid launches nothing."""
    if 0 in grid:
        return
    launches[kernel.__name__] += 1
    settings.setdefault("enable_fp_fusion", True)  # a * b + c rounds once, which Triton 3.10 does only if asked
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            binary = kernel[grid](first, *arguments, **settings)
    else:
        binary = kernel[grid](first, *arguments, **settings)
    if _recording.made is not None:
        named = (settings[name] for name in kernel.arg_names[1 + len(arguments) :])
        _recording.made.launches.append(Launch(kernel.__name__, binary, grid, (first, *arguments, *named)))
