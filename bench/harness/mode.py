"""How a problem is run, apart from its sizes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastfusion.bench.harness.machine import DEVICE


@dataclass(frozen=True)
class Mode:
    dtype: torch.dtype = torch.bfloat16
    training: bool = True
    eager: bool = False
    """Wall time of plain calls, in place of GPU time of graph replays."""
    device: str = DEVICE

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def label(self, problem: str) -> str:
        """`problem`, and whatever differs from the default mode."""
        is_usual = self.dtype == torch.bfloat16 and self.on_gpu
        dtype = "" if is_usual else f", {str(self.dtype).removeprefix('torch.')}"
        return f"{problem}{dtype}{', inference' * (not self.training)}{', eager calls' * self.eager}"

    def leaf(self, x: Tensor) -> Tensor:
        return x.detach().to(self.device).requires_grad_(self.training)

    def noise(self, *shape: int) -> Tensor:
        return self.leaf(torch.randn(shape, device=self.device, dtype=self.dtype))

    def feature_map(self, shape: tuple[int, ...], channels_last: bool) -> Tensor:
        """Noise whose last three axes are C, H and W."""
        if not channels_last:
            return self.noise(*shape)
        return self.leaf(self.noise(*shape[:-3], *shape[-2:], shape[-3]).movedim(-1, -3))

    def floor_bytes(self, elements: int, forward: float, backward: float) -> int:
        """The bytes of that many passes over `elements` numbers."""
        return int(self.dtype.itemsize * elements * (forward + backward * self.training))


GRAPHED, EAGER = Mode(), Mode(eager=True)


def by(*sizes: int) -> str:
    return "×".join(map(str, sizes))
