"""The two ways in which attention chooses the weights to drop."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

STEPS = 2**24  # a probability is rounded to a multiple of 1 / STEPS


def draw_kept(shape: Sequence[int], p: float, device: torch.device) -> Tensor:
    """A flag for each weight. On a CPU, `torch.dropout` would keep the same ones."""
    return torch.empty(shape, dtype=torch.bool, device=device).bernoulli_(1 - p)


def draw_seeds(device: torch.device) -> Tensor:
    """Two numbers from torch's generator, from which either pass can work out any weight's flag."""
    return torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device)


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser on the low 32 bits. Its factors are written less 2³², so that int64 holds a product."""
    x = x & 0xFFFFFFFF
    x = (x ^ x >> 16) * (0x85EBCA6B - 2**32) & 0xFFFFFFFF
    x = (x ^ x >> 13) * (0xC2B2AE35 - 2**32) & 0xFFFFFFFF
    return x ^ x >> 16


def kept_by(seeds: Tensor, shape: Sequence[int], p: float) -> Tensor:
    """The flags of weights [..., keys]: a hash of each one's row and column."""
    rows = torch.arange(prod(shape[:-1]), device=seeds.device).view(*shape[:-1], 1)
    columns = torch.arange(shape[-1], device=seeds.device)
    return _mix(_mix(rows + seeds[0]) + _mix(columns + seeds[1])) >> 8 >= round(p * STEPS)


def gain(p: float) -> float:
    """The factor of the weights that are kept."""
    return 1 / (1 - p) if p < 1 else 0.0
