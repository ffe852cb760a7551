"""One tensor for several consumers."""

from typing import Any

import torch
from torch import Tensor

from fastfusion.backend import runs_fused
from fastfusion.ops._dispatch import define
from fastfusion.shapes import empty_like_dense

_add_up = define("add_up(Tensor[] terms) -> Tensor", "fork:add_up", lambda terms: empty_like_dense(terms[0]))


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branches: int) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(x.view_as(x) for _ in range(branches))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, None]:
        terms = [gradient for gradient in incoming if gradient is not None]
        if len(terms) > 2 and not torch.is_grad_enabled():
            return _add_up(terms), None
        return sum(terms[1:], terms[0]) if terms else None, None


def fork(x: Tensor, branches: int) -> tuple[Tensor, ...]:
    """x[B,C,...], `branches` times. Autograd would add their gradients in pairs: 6 passes for three, where 4 do."""
    if x.requires_grad and not torch.compiler.is_compiling() and runs_fused("fork", x):
        return _Fork.apply(x, branches)
    return (x,) * branches
