"""Timers. Contenders take turns, so that drift in clocks or temperature favours none of them."""

import gc
import time
from collections.abc import Mapping
from functools import cache
from statistics import median

import torch

from fastfusion.tuning.clock import Work, capture, device_samples

__all__ = ["Work", "bytes_per_us", "capture", "device_times", "peak_mib", "wall_times"]


def device_times(works: Mapping[str, Work], rounds: int = 20) -> dict[str, float]:
    """Median µs on the GPU's clock, with the L2 flushed before each call."""
    return {name: median(times) for name, times in device_samples(works, rounds).items()}


def wall_times(works: Mapping[str, Work], rounds: int = 7, calls: int = 20) -> dict[str, float]:
    """Median µs of wall time for each call, launch costs included."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    samples: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds + 1):
        for name, work in works.items():
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            wait()
            samples[name].append(1e6 * (time.perf_counter() - start) / calls)
    return {name: median(times[1:]) for name, times in samples.items()}


def peak_mib(work: Work) -> float:
    """GPU memory that one call needs beyond what is already allocated."""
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
