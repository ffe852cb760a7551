"""Where the benchmarks run: on the GPU, or else on the CPU."""

import platform
from importlib.metadata import version

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HALF = torch.bfloat16 if ON_GPU else torch.float16  # Triton's interpreter computes bfloat16 wrongly


def describe() -> str:
    if not ON_GPU:
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads, torch {torch.__version__}"
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {version('triton')}"


def short_name(machine: str) -> str:
    """The device of a machine that `describe` named, such as "H100"."""
    return machine.partition(",")[0].removeprefix("NVIDIA ").partition(" 80GB")[0]


def release_memory() -> None:
    """Also raises if an earlier kernel has faulted, after which nothing can run in this process."""
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
