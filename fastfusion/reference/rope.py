"""Rotary position encoding (Su et al., 2021)."""

import torch
from torch import Tensor


def rope_angles(length: int, head_size: int, base: float, device: torch.device) -> Tensor:
    """[length, head_size / 2] in float64; float32 angles are off by 4e-3 at position 32,768."""
    exact = torch.device("cpu") if device.type == "mps" else device  # Apple GPUs have no float64
    exponents = torch.arange(0, head_size, 2, dtype=torch.float64, device=exact) / head_size
    return torch.arange(length, dtype=torch.float64, device=exact)[:, None] * base**-exponents


def rotate(x: Tensor, base: float = 10000.0) -> Tensor:
    """Turn channels (2i, 2i+1) of token m in x[..., L, D] by m·base^(-2i/D)."""
    angles = rope_angles(x.shape[-2], x.shape[-1], base, x.device)
    precise = torch.promote_types(x.dtype, torch.float32)
    cos, sin = angles.cos().to(x.device, precise), angles.sin().to(x.device, precise)
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2).to(x.dtype)
