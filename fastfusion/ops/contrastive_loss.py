"""UCFFormer's contrastive loss."""

import torch
from torch import Tensor

from fastfusion import reference
from fastfusion.ops._checks import check_tensor
from fastfusion.ops._dispatch import Operator
from fastfusion.ops._library import define, differentiable


def contrastive_loss(similarity: Tensor, valid: Tensor | None = None) -> Tensor:
    """−log s, summed over modalities and averaged over the batch.

    Below s = 0.1 the logarithm gives way to its tangent line, so the loss stays finite at zero and negative
    similarities, and each term's slope is never steeper than −10.

    Args:
        similarity: [B,N-1], as `align_modalities` returns it.
        valid: bool [B,N-1], False for the pairs to leave out, such as those that are never both present. They may
            hold anything, NaN included. The divisor stays B.

    Returns:
        A scalar in at least float32; 0 for an empty batch.
    """
    return _operator(similarity, valid)


def _check(similarity: Tensor, valid: Tensor | None) -> None:
    check_tensor("similarity", similarity, ("B", "N-1"))
    if valid is not None:
        check_tensor("valid", valid, similarity.shape, like=similarity, dtype=torch.bool)


_forward = define(
    "contrastive_loss(Tensor similarity, Tensor? valid) -> Tensor",
    "contrastive_loss:forward",
    lambda similarity, _: similarity.new_empty((), dtype=torch.float32),
)
_backward = define(
    "contrastive_loss_backward(Tensor similarity, Tensor? valid, Tensor dloss) -> Tensor",
    "contrastive_loss:backward",
    lambda similarity, *_: similarity.new_empty(similarity.shape),
)
_call = differentiable(
    _forward,
    lambda ctx, inputs, _: ctx.save_for_backward(*inputs),
    lambda ctx, dloss: (_backward(*ctx.saved_tensors, dloss),),
)
_operator = Operator("contrastive_loss", _check, reference.contrastive_loss, fused=_call)
