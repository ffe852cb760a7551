"""RoPE from a table made beforehand, as anyone tuning the plain model would write it.

The reference computes its angles in float64 on every call, and Inductor repeats that for every element.
"""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from unittest import mock

import torch
from torch import Tensor

from fastfusion.reference.rope import rope_angles


def tabulated_rope(tokens: int, head_sizes: Iterable[int]) -> AbstractContextManager[object]:
    """While this is open, the plain pooled attention reads the table."""
    angles = {size: rope_angles(tokens, size, 10000.0, torch.device("cuda")) for size in head_sizes}
    tables = {size: (values.cos().float(), values.sin().float()) for size, values in angles.items()}

    def rotate(x: Tensor, base: float) -> Tensor:
        (cos, sin), (a, b) = tables[x.shape[-1]], x.unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2).to(x.dtype)

    return mock.patch.object(sys.modules["fastfusion.reference.pooled_attention"], "rotate", rotate)
