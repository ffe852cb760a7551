"""Where the benchmarks run: on the GPU, or else on the CPU."""

import os
import platform
import re
from importlib.metadata import version

import torch

from fastfusion.files import counted

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HALF = torch.bfloat16 if ON_GPU else torch.float16  # Triton's interpreter computes bfloat16 wrongly
_THREADS = re.compile(r", (\d+) threads?")


def describe() -> str:
    if not ON_GPU:
        name = str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine()).replace(",", "")
        return f"{name} CPU, {counted(torch.get_num_threads(), 'thread')}, torch {torch.__version__}"
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {version('triton')}"


def short_name(machine: str) -> str:
    """The device of a machine that `describe` named, such as "H100"."""
    return machine.partition(",")[0].removeprefix("NVIDIA ").partition(" 80GB")[0]


def threads_of(machine: str) -> int | None:
    """Of a machine that `describe` named. A GPU has none."""
    return int(found[1]) if (found := _THREADS.search(machine)) else None


def without_threads(machine: str) -> str:
    return _THREADS.sub("", machine)


def memory_bytes() -> int:
    return torch.cuda.mem_get_info()[1] if ON_GPU else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def release_memory() -> None:
    """Also raises if an earlier kernel has faulted, after which nothing can run in this process."""
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
