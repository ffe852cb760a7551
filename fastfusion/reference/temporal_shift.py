"""Temporal shift (Lin, Gan and Han, "TSM: Temporal Shift Module for Efficient Video Understanding", ICCV 2019)."""

import torch
from torch import Tensor


def temporal_shift(x: Tensor, *, divisor: int = 8) -> Tensor:
    """x [B,T,C,H,W]. The first C // divisor channels take step t+1 and the next take step t−1."""
    fold = x.shape[2] // divisor
    ahead, behind, rest = x[:, :, :fold], x[:, :, fold : 2 * fold], x[:, :, 2 * fold :]
    zeros = torch.zeros_like(ahead[:, :1])
    return torch.cat([torch.cat([ahead[:, 1:], zeros], 1), torch.cat([zeros, behind[:, :-1]], 1), rest], 2)
