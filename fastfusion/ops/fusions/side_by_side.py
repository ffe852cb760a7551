"""The sum of two stacks, with their members side by side in the channels."""

from typing import Any

import torch
from torch import Tensor

from fastfusion.ops._dispatch import may_fuse


def add_side_by_side(a: Tensor, b: Tensor) -> Tensor:
    """a + b, from [G,...,C] to [...,G·C], written in place there."""
    return (_AddSideBySide.apply(a, b) if may_fuse(a) else (a + b).movedim(0, -2)).flatten(-2)


class _AddSideBySide(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        total = a.new_empty(a.movedim(0, -2).shape, dtype=torch.result_type(a, b))
        torch.add(a, b, out=total.movedim(-2, 0))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gradient = gradient.movedim(-2, 0).contiguous()  # once, for the kernels behind both terms
        return gradient, gradient
