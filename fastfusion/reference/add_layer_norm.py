"""The joint between two blocks of a pre-norm Transformer."""

import torch
import torch.nn.functional as F
from torch import Tensor


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, *, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """The layer norm of residual + x, in x's dtype, and that sum, in residual's. weight and bias are [C] or [G,C]."""
    total = (residual + x).to(residual.dtype)
    if weight.ndim == 2:
        shape = (len(weight), *[1] * (x.ndim - 2), x.shape[-1])
        weight, bias = weight.reshape(shape), bias.reshape(shape)
    normed = F.layer_norm(total.to(torch.promote_types(total.dtype, weight.dtype)), x.shape[-1:], eps=eps)
    return (normed * weight + bias).to(x.dtype), total
