"""Timers. Contenders take turns, so that drift in clocks or temperature favours none of them."""

import gc
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from math import ceil, inf
from statistics import median

import torch

from bench.harness import turns
from bench.harness.machine import ON_GPU
from fastfusion.tuning import clock
from fastfusion.tuning.clock import Work

# On an idle GPU a tiny kernel is done in some 20 µs. Beside another process's work, it waits out a time slice.
IDLE_US, ATTEMPTS = 500, 30

brief = False
"""Set where the times do not matter. Wall times then come from one call of each contender."""


def _wait() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def _wall_us(work: Work, calls: int = 1) -> float:
    _wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    _wait()
    return 1e6 * (time.perf_counter() - start) / calls


def _wall_samples(works: Mapping[str, Work], rounds: int, calls: int, turn_us: float = inf) -> dict[str, list[float]]:
    if brief:
        return {name: [_wall_us(work)] * rounds for name, work in works.items()}
    counts = dict.fromkeys(works, calls)
    if turn_us < inf:
        counts = {name: min(calls, ceil(turn_us / _wall_us(work))) for name, work in works.items()}
    samples = [{name: _wall_us(work, counts[name]) for name, work in works.items()} for _ in range(rounds + 1)]
    return {name: [sample[name] for sample in samples[1:]] for name in works}


def _is_idle() -> bool:
    """Whether the GPU finishes, within a second, all that other processes had queued."""
    if not ON_GPU:
        return True
    tiny, give_up = torch.zeros(1, device="cuda"), time.monotonic() + 1
    while median(_wall_us(tiny.zero_) for _ in range(15)) > IDLE_US:
        if time.monotonic() > give_up:
            return False
    return True


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Pauses the other jobs, at a moment when none has left long work on the GPU."""
    _wait()
    for _ in range(ATTEMPTS):
        with turns.alone():
            if _is_idle():
                yield
                return
        time.sleep(3)  # a kernel may be waiting for its paused process, as under compute-sanitizer
    raise RuntimeError("not timed, because another process keeps the GPU busy")


def capture(work: Work) -> Work:
    """`work` as a CUDA graph, where there are any."""
    return clock.capture(work) if ON_GPU else work


def device_samples(works: Mapping[str, Work], rounds: int = 20) -> dict[str, list[float]]:
    """µs on the device's clock in each round. A GPU's L2 is flushed before each call."""
    with _undisturbed():
        return clock.device_samples(works, rounds) if ON_GPU else _wall_samples(works, rounds, 1)


def device_times(works: Mapping[str, Work], rounds: int = 20) -> dict[str, float]:
    return {name: median(times) for name, times in device_samples(works, rounds).items()}


def wall_times(works: Mapping[str, Work], rounds: int = 7, calls: int = 20, turn_us: float = inf) -> dict[str, float]:
    """Median µs of wall time for each call, launch costs included. A turn ends early once it has filled `turn_us`."""
    with _undisturbed():
        return {name: median(times) for name, times in _wall_samples(works, rounds, calls, turn_us).items()}


def peak_mib(work: Work) -> float | None:
    """GPU memory that one call needs beyond what is already allocated."""
    if not ON_GPU:
        return None
    gc.collect()  # garbage freed during the call would hide what it needs
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


@cache
def bytes_per_us() -> float:
    """The rate of a large copy on this GPU, counting bytes read and written."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_times({"copy": lambda: target.copy_(source)}, rounds=5)["copy"]
