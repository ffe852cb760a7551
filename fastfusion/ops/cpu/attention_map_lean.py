"""Pooled attention's map in the fewest passes over memory that plain PyTorch allows: the faster form on a CPU."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fastfusion.reference.rope import rope_angles, rotate
from fastfusion.reference.softmax_beta import softmax_beta


def lean_attention_map(
    qk: Tensor,
    bias: Tensor | None,
    alpha: Tensor | None,
    prior: Tensor | None,
    beta: float | Tensor,
    rope_base: float | None,
    scale: float,
    activation: str,
) -> Tensor:
    """Equal to `reference.attention_map` on the halves of qk[B,S,L,2,H,D] + bias[2,H,D]."""
    _, segments, tokens, _, _, head_size = qk.shape
    precise = torch.promote_types(qk.dtype, torch.float32)
    # Always a copy, since a complex view cannot start at an odd offset.
    rows = qk.permute(3, 0, 4, 2, 1, 5).clone(memory_format=torch.contiguous_format)
    rows = rows.to(precise).flatten(4)  # [2,B,H,L,S·D]
    if bias is not None:
        rows = rows + bias.to(precise).repeat(1, 1, segments)[:, None, :, None]
    scales = rows.new_tensor([scale, 1.0]).view(2, 1, 1, 1, 1)
    if rope_base is None:
        rows = rows * scales
    elif torch.compiler.is_compiling():  # Inductor has no complex numbers
        rows = rotate(rows.unflatten(4, (segments, -1)).transpose(3, 4), rope_base).transpose(3, 4).flatten(4) * scales
    else:  # a rotation of channel pairs is one complex product
        angles = rope_angles(tokens, head_size, rope_base, qk.device)
        turns = torch.complex(angles.cos().to(precise), angles.sin().to(precise)).repeat(1, segments) * scales
        rows = torch.view_as_real(torch.view_as_complex(rows.unflatten(4, (-1, 2))) * turns).flatten(4)
    q, k = rows.to(qk.dtype).unbind()

    if activation != "softmax":
        weights = getattr(torch, activation)(q @ k.mT)
    elif isinstance(beta, Tensor) or beta == 0:
        weights = softmax_beta(q @ k.mT, beta)
    else:  # β is one more score, which lets torch's own softmax do the work
        weights = F.pad(q @ k.mT, (0, 1), value=math.log(beta)).softmax(3, precise)[..., :tokens]
    if alpha is not None:
        weights = alpha[:, None, None] * weights
    return (weights if prior is None else weights + prior).to(qk.dtype)
