"""Pooled attention in the fewest passes over memory that eager PyTorch allows on a CPU."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from fastfusion import reference
from fastfusion.bench.peers.rope import rope_turns


@cache
def _scaled_turns(segments: int, tokens: int, head_size: int) -> Tensor:
    """[2,1,1,L,S·D/2]: RoPE for q, with the scores' scale in it, and for k."""
    turns = torch.view_as_complex(rope_turns(tokens, head_size, "cpu")).repeat(1, segments)
    return torch.stack([turns / (segments * head_size**0.5), turns])[:, None, None]


def lean_pooled_attention(qk: Tensor, x: Tensor, alpha: Tensor, prior: Tensor, bias: Tensor | None = None) -> Tensor:
    """Equal to `reference.pooled_attention_packed` with RoPE and β = 1."""
    _, segments, tokens, _, _, head_size = qk.shape
    rows = qk.permute(3, 0, 4, 2, 1, 5).contiguous().float().flatten(4)  # [2,B,H,L,S·D]
    if bias is not None:
        rows = rows + bias.repeat(1, 1, segments)[:, None, :, None]
    turned = torch.view_as_complex(rows.unflatten(4, (-1, 2))) * _scaled_turns(segments, tokens, head_size)
    q, k = torch.view_as_real(turned).flatten(4).to(qk.dtype).unbind()
    weights = F.pad(q @ k.mT, (0, 1)).softmax(3, torch.float32)[..., :tokens]  # β is one more score
    return reference.apply_map((alpha[:, None, None] * weights + prior).to(qk.dtype), x)
