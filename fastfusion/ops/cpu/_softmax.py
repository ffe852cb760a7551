"""RoPE and β, in the form in which both attentions' kernels take them."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from fastfusion.reference.rope import rope_angles


def rope_table(tokens: int, head_size: int, base: float | None, halves: bool = False) -> Tensor | None:
    """As rope.h describes it. Lengths share tables by powers of two."""
    return None if base is None else _table(1 << (tokens - 1).bit_length(), head_size, base, halves)


@lru_cache(maxsize=16)
def _table(tokens: int, head_size: int, base: float, halves: bool) -> Tensor:
    angles = rope_angles(tokens, head_size, base, torch.device("cpu"))
    return table_of(angles.cos().float(), angles.sin().float(), halves)


def table_of(cos: Tensor, sin: Tensor, halves: bool) -> Tensor:
    """[2, ..., D] from two tensors [..., D/2]."""
    axis = -2 if halves else -1
    return torch.stack([torch.stack([cos, cos], axis), torch.stack([-sin, sin], axis)]).flatten(-2).contiguous()


def log_betas(like: Tensor, heads: int, betas: Tensor | None, beta: float) -> Tensor:
    return _same_for_all(heads, beta, like.device) if betas is None else betas.float().log()


@lru_cache(maxsize=64)
def _same_for_all(heads: int, beta: float, device: torch.device) -> Tensor:
    return torch.full((heads,), math.log(beta) if beta else -math.inf, dtype=torch.float32, device=device)
