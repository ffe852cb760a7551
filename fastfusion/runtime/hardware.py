"""Chooses the device and the arithmetic."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, get_args

import torch

from fastfusion.errors import InputError
from fastfusion.settings import check_choice

Precision = Literal["auto", "float32", "bfloat16", "float16"]


def choose_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise InputError(f"unknown device '{name}'; use auto, cpu, cuda or cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"device '{name}' is not available: PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 on hardware that computes it natively, else float16 on a GPU and float32 on a CPU."""
    check_choice("precision", precision, get_args(Precision))
    if precision != "auto":
        return getattr(torch, precision)
    if device.type != "cuda":
        return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def describe(device: torch.device, dtype: torch.dtype) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return f"{name} in {str(dtype).removeprefix('torch.')}"


def gpu_is_lost() -> bool:
    """Whether a kernel has crashed the GPU for this process. The error that followed may be of any library's type."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def arithmetic(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Runs a forward pass in `dtype`."""
    if dtype != torch.float32:
        # Cached casts of the weights would outlive a graph capture.
        return torch.autocast(device.type, dtype, cache_enabled=False)
    # TF32 kernels differ by batch size in the third digit, which would tie a clip's result to its batch.
    cudnn: Any = torch.backends.cudnn
    return without_tf32(cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul) if device.type == "cuda" else nullcontext()


@contextmanager
def without_tf32(*backends: Any) -> Iterator[None]:
    """For some of `torch.backends`. Unlike `cudnn.flags`, it works whichever of torch's two ways has set them."""
    rounding = [backend for backend in backends if backend.fp32_precision == "tf32"]
    for backend in rounding:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend in rounding:
            backend.fp32_precision = "tf32"


@contextmanager
def tuned_convolutions() -> Iterator[None]:
    """Lets cuDNN time its algorithms, unless the caller has asked for repeatable ones."""
    cudnn, previous = torch.backends.cudnn, torch.backends.cudnn.benchmark
    cudnn.benchmark = previous or not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled())
    try:
        yield
    finally:
        cudnn.benchmark = previous
