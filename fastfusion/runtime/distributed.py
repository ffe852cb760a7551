"""The processes that share a job: one, or all that `torchrun` started."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist

from fastfusion.errors import InputError
from fastfusion.runtime.hardware import choose_device

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    host_group: dist.ProcessGroup | None = None  # for messages between hosts, which must not wait for a GPU

    @property
    def distributed(self) -> bool:
        return self.host_group is not None

    @property
    def leads(self) -> bool:
        """The first process alone prints and writes."""
        return self.rank == 0

    def share(self, clips: np.ndarray) -> np.ndarray:
        """This process's part. The parts differ in length by at most one, and nothing is padded or repeated."""
        return np.array_split(clips, self.size)[self.rank]

    def gather(self, value: T) -> list[T]:
        """Every process's value, in rank order."""
        if not self.distributed:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.host_group)
        return values

    def any_of(self, *wishes: int) -> list[int]:
        """For each wish, the largest value that any process gave."""
        if not self.distributed:
            return list(wishes)
        tensor = torch.tensor(wishes, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.host_group)
        return tensor.tolist()

    def average(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.distributed:
            dist.all_reduce(tensor)
            tensor /= self.size
        return tensor

    def copy_from_leader(self, module: torch.nn.Module) -> None:
        """Batch-norm statistics drift apart between processes; the first one's are those that get saved."""
        if self.distributed:
            for buffer in module.buffers():
                dist.broadcast(buffer, src=0)

    def on_leader(self, action: Callable[[], T]) -> T:
        """Runs `action` in the first process, and gives its result or its InputError to all, so that none hangs."""
        outcome: Any = None
        try:
            outcome = action() if self.leads else None
        except InputError as error:
            outcome = error
        if self.distributed:
            box = [outcome]
            dist.broadcast_object_list(box, src=0, group=self.host_group)
            outcome = box[0]
        if isinstance(outcome, InputError):
            raise outcome
        return outcome


@contextmanager
def join_world(device_name: str) -> Iterator[World]:
    """Joins the process group if this process was started by `torchrun`."""
    device = choose_device(device_name)
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    if device.type == "cuda":
        if launched and ":" not in device_name:
            device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    if not launched:
        yield World(device)
        return
    owns_group = not dist.is_initialized()
    if owns_group:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        host_group = cast(dist.ProcessGroup, dist.new_group(backend="gloo"))
        yield World(device, dist.get_rank(), dist.get_world_size(), host_group)
        dist.destroy_process_group(host_group)
    finally:
        if owns_group:
            dist.destroy_process_group()
