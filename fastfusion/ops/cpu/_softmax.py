"""RoPE and β, in the form in which both attentions' kernels take them."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from fastfusion.reference.rope import rope_angles


def rope_table(tokens: int, head_size: int, base: float | None) -> Tensor | None:
    """As rope.h describes it. Lengths share tables by powers of two."""
    return None if base is None else _table(1 << (tokens - 1).bit_length(), head_size, base)


@lru_cache(maxsize=16)
def _table(tokens: int, head_size: int, base: float) -> Tensor:
    angles = rope_angles(tokens, head_size, base, torch.device("cpu"))
    cos, sin = angles.cos().float(), angles.sin().float()
    return torch.stack([torch.stack([cos, cos], 2), torch.stack([-sin, sin], 2)]).flatten(2)


def log_betas(like: Tensor, heads: int, betas: Tensor | None, beta: float) -> Tensor:
    if betas is None:
        return like.new_full((heads,), math.log(beta) if beta else -math.inf, dtype=torch.float32)
    return betas.float().log()
