"""Replays a function of tensors from CUDA graphs."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# The first call compiles kernels and allocates state; the second runs as every later one will.
EAGER_CALLS = 2


@dataclass(frozen=True)
class _Capture:
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Tensor]
    output: Tensor


class Graphed:
    """Calls `function` on `device`, from one CUDA graph for each set of input shapes.

    The first calls with given shapes run eagerly. They are real calls and no rehearsal, so a training step needs no
    weights restored afterwards. A graph freezes every Python value that the function reads: whatever changes between
    calls, such as a learning rate, must live in a tensor. On a CPU, or with `enabled=False`, every call is eager.

    An object that keeps a `Graphed` of its own method should bind that to a `weakref.proxy` of itself. Otherwise the
    graphs and their memory outlive it, until a garbage collection.

    Inputs may be on any device. Nothing here waits for the GPU, except meeting a new shape.
    """

    def __init__(
        self, function: Callable[[dict[str, Tensor]], Tensor], device: torch.device | str, *, enabled: bool = True
    ) -> None:
        self.function = function
        self.device = torch.device(device)
        self.enabled = enabled and self.device.type == "cuda"
        self.replays = 0
        self._calls: Counter[Hashable] = Counter()
        self._captures: dict[Hashable, _Capture] = {}
        if self.enabled:
            self._stream = torch.cuda.Stream(self.device)
            self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        if not self.enabled:
            return self.function(to_device(inputs, self.device))
        shapes = tuple((name, tensor.shape, tensor.dtype) for name, tensor in inputs.items())
        self._calls[shapes] += 1
        with torch.cuda.device(self.device):
            if self._calls[shapes] <= EAGER_CALLS:
                self._drop_captures()
                return self._warm_up(to_device(inputs, self.device))
            if shapes not in self._captures:
                self._captures[shapes] = self._capture(to_device(inputs, self.device))
            capture = self._captures[shapes]
            for name, tensor in inputs.items():
                capture.inputs[name].copy_(_pinned(tensor), non_blocking=True)
            capture.graph.replay()
            self.replays += 1
            return capture.output.clone()  # the graphs share their memory, so any replay may overwrite it

    def _drop_captures(self) -> None:
        """An eager call cannot use the graphs' memory, so keeping them meanwhile would double the peak."""
        if self._captures:
            torch.cuda.synchronize()
            self._captures.clear()
            self._pool = torch.cuda.graph_pool_handle()
            torch.cuda.empty_cache()

    def _warm_up(self, inputs: dict[str, Tensor]) -> Tensor:
        """Runs on the capturing stream, for which cuBLAS and autograd set up state on first use."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self.function(inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output.detach().clone()

    def _capture(self, inputs: dict[str, Tensor]) -> _Capture:
        graph = torch.cuda.CUDAGraph()
        inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        with capturing(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            output = self.function(dict(inputs))
        return _Capture(graph, inputs, output.detach())


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, **options: Any) -> Iterator[None]:
    """`torch.cuda.graph` without garbage collections: one that frees an old graph would invalidate the capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        with torch.cuda.graph(graph, **options):
            yield
    finally:
        if collecting:
            gc.enable()


def to_device(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Moves tensors without making the host wait for a GPU."""
    if device.type != "cuda":
        return {name: tensor.to(device) for name, tensor in tensors.items()}
    return {name: _pinned(tensor).to(device, non_blocking=True) for name, tensor in tensors.items()}


def _pinned(tensor: Tensor) -> Tensor:
    return tensor.pin_memory() if tensor.is_cpu else tensor
