"""Plain pooled attention as anyone tuning it would write it.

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

from fastfusion.reference.rope import rope_angles


def _softmax_beta(scores: Tensor, beta: float) -> Tensor:
    return F.pad(scores, (0, 1), value=log(beta)).softmax(-1)[..., :-1]


def tuned_plain_attention(tokens: int, head_sizes: Iterable[int]) -> AbstractContextManager[object]:
    """While this is open, the reference reads RoPE from a table and uses torch's own softmax."""
    angles = {size: rope_angles(tokens, size, 10000.0, torch.device("cuda")) for size in head_sizes}
    tables = {size: (values.cos().float(), values.sin().float()) for size, values in angles.items()}

    def rotate(x: Tensor, base: float) -> Tensor:
        (cos, sin), (a, b) = tables[x.shape[-1]], x.unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2).to(x.dtype)

    module = sys.modules["fastfusion.reference.pooled_attention"]
    return mock.patch.multiple(module, rotate=rotate, softmax_beta=_softmax_beta)
