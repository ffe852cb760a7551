"""Plain RoPE and pooled attention as anyone tuning it would write them.

The reference computes RoPE's angles in float64 on every call, and Inductor repeats that for every element.
"""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from math import log
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional as F

from fastfusion.bench.harness.machine import DEVICE
from fastfusion.reference.rope import rope_angles


def _softmax_beta(scores: Tensor, beta: float) -> Tensor:
    return F.pad(scores, (0, 1), value=log(beta)).softmax(-1)[..., :-1]


def rope_turns(length: int, head_size: int, device: str) -> Tensor:
    """[length, head_size / 2, 2]: each cosine beside its sine."""
    angles = rope_angles(length, head_size, 10000.0, torch.device(device))
    return torch.stack([angles.cos(), angles.sin()], dim=-1).float()


def turn(x: Tensor, turns: Tensor) -> Tensor:
    """RoPE on x[...,L,D], in a form that Inductor fuses."""
    (cos, sin), (a, b) = turns.unbind(-1), x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2).to(x.dtype)


def tuned_plain_attention(
    tokens: int, head_sizes: Iterable[int], device: str = DEVICE
) -> AbstractContextManager[object]:
    """While this is open, the reference reads RoPE from a table and uses torch's own softmax."""
    tables = {size: rope_turns(tokens, size, device) for size in head_sizes}
    module = sys.modules["fastfusion.reference.pooled_attention"]
    return mock.patch.multiple(module, rotate=lambda x, base: turn(x, tables[x.shape[-1]]), softmax_beta=_softmax_beta)
