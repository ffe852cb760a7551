"""A batch norm with two consumers, whose gradients are added as its backward pass reads them."""

from typing import Any

from torch import Tensor

from fastfusion.ops._dispatch import Fusion
from fastfusion.ops._library import first_order
from fastfusion.ops.batch_norm_act import Norm, check_norm, forward, gradients, kernel_inputs, normalise, to_save


def _in_turn(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    y = normalise(x, residual, norm)
    return y, y


def forward_twice(ctx: Any, inputs: tuple[Any, ...], *also_saved: Tensor) -> tuple[Tensor, Tensor]:
    """The output and an alias of it. `also_saved` goes in front of the saved tensors."""
    y, signs = forward(*inputs)
    ctx.save_for_backward(*also_saved, *to_save(ctx, inputs, signs))
    return y, y.view_as(y)


_call = first_order("normalise_twice", lambda ctx, *inputs: forward_twice(ctx, inputs), gradients)
normalise_twice = Fusion("normalise_twice", check_norm, _in_turn, fused=lambda *given: _call(*kernel_inputs(*given)))
"""`normalise`, once for each consumer."""
