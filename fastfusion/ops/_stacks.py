"""The argument check of operators that take one layer's parameters or a stack of them."""

from torch import Tensor

from fastfusion.ops._checks import check_tensor


def check_stack(x: Tensor, weight: Tensor, layer_shape: tuple[str, ...]) -> tuple[int, ...]:
    """Check x [...,C] and a weight of shape [*layer_shape, C]. Returns () or, for a stack, (G,)."""
    rank = x.ndim if isinstance(x, Tensor) else 0
    check_tensor("x", x, ("...",) * (rank - 1) + ("C",))
    stacked = isinstance(weight, Tensor) and weight.ndim == len(layer_shape) + 2 and rank > 1
    stack = (x.shape[0],) if stacked else ()
    check_tensor("weight", weight, (*stack, *layer_shape, x.shape[-1]), like=x)
    if weight.numel() == 0:
        raise ValueError(f"weight must not be empty, but has shape {list(weight.shape)}")
    return stack
