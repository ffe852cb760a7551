"""Softmax-β, which lets a query attend to nothing."""

import torch
from torch import Tensor


def softmax_beta(scores: Tensor, beta: float | Tensor) -> Tensor:
    """exp(s) / (Σ exp(s) + β) over the last axis of scores[..., H, Lq, Lk], with β a number or one value per head.

    Masked scores are -inf; a row of them gives zeros.
    """
    s = scores.to(torch.promote_types(scores.dtype, torch.float32))
    beta = beta.to(s.dtype)[:, None, None] if isinstance(beta, Tensor) else s.new_full((), beta)
    # log β joins the maximum like one more key. The shift cancels, so it carries no gradient.
    top = torch.maximum(s.detach().amax(-1, keepdim=True), beta.detach().log())
    top = torch.where(top.isinf(), 0.0, top)
    weights = (s - top).exp()
    total = weights.sum(-1, keepdim=True) + beta * (-top).clamp(max=87.0).exp()  # 0·exp(large) must stay 0
    return (weights / torch.where(total == 0, 1.0, total)).to(scores.dtype)


def softmax_sinks(scores: Tensor, sinks: Tensor) -> Tensor:
    """Softmax-β for β = exp(sinks), which is never computed: each head's sink is the score of one more key."""
    extended = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
    return softmax_beta(extended, 0.0)[..., :-1]


def biased(scores: Tensor, bias: Tensor) -> Tensor:
    """Their sum in at least float32, since a mask may hold the lowest number of its dtype."""
    return scores.to(torch.promote_types(scores.dtype, torch.float32)) + bias
