"""Skips the all-zero bodies that pad a batch, exactly.

They all have the same activations, so one can stand for the rest, if batch norm counts it that many times.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_SIZES = 16


def round_up_bodies(bodies: int, slots: int) -> int:
    """A bound on `bodies` from a few fixed ones, so that a few CUDA graphs serve every batch of `slots` = B·P."""
    step = max(slots // _SIZES, 1)
    return min((bodies // step + 1) * step - 1, slots)  # with the stand-in, a multiple of the step


class Selection(NamedTuple):
    slots: Tensor  # [bodies + 1]: which of the B·P bodies to compute; the last is the stand-in
    weights: Tensor  # [bodies + 1]: how many bodies each stands for
    counts: Tensor  # [B, bodies + 1]: how many of those belong to each clip


def select_bodies(x: Tensor, bodies: int) -> Selection:
    """For x[B,C,T,V,P] with at most `bodies` bodies that are not all zero. Never waits for the GPU."""
    absent = (x == 0).flatten(1, 3).all(1).flatten()
    order = absent.to(torch.uint8).argsort(stable=True)
    torch._assert_async(absent[order[bodies : bodies + 1]], "x holds more bodies than `bodies` says")
    computed_at = order.argsort().clamp(max=bodies).view(x.shape[0], x.shape[4], 1)
    counts = (computed_at == torch.arange(bodies + 1, device=x.device)).sum(1, dtype=torch.float32)
    return Selection(order[: bodies + 1], counts.sum(0), counts)
