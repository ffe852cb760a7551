"""Rotary position encoding (Su et al., 2021)."""

import torch
from torch import Tensor


def rope_angles(length: int, head_size: int, base: float, device: torch.device, first: int = 0) -> Tensor:
    """[length, head_size / 2] from position `first`, in float64; float32 angles are off by 4e-3 at 32,768."""
    exact = torch.device("cpu") if device.type == "mps" else device  # Apple GPUs have no float64
    exponents = torch.arange(0, head_size, 2, dtype=torch.float64, device=exact) / head_size
    return torch.arange(first, first + length, dtype=torch.float64, device=exact)[:, None] * base**-exponents


def rope_turns(
    x: Tensor, length: int, first: int, base: float, cos: Tensor | None = None, sin: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The cosines and sines [..., length, D/2] for x[..., D] from position `first`: rows of those given, if any."""
    precise = torch.promote_types(x.dtype, torch.float32)
    if cos is None or sin is None:
        angles = rope_angles(length, x.shape[-1], base, x.device, first)
        return angles.cos().to(x.device, precise), angles.sin().to(x.device, precise)
    positions = torch.arange(first, first + length, device=x.device).clamp(min=0)  # an earlier query sees no key
    return cos.index_select(-2, positions).to(precise), sin.index_select(-2, positions).to(precise)


def turn(x: Tensor, cos: Tensor, sin: Tensor, halves: bool = False) -> Tensor:
    """Turn channels (2i, 2i+1) of x[..., L, D], or with `halves` channels (i, i + D/2), by the angles [..., L, D/2]."""
    a, b = x.chunk(2, -1) if halves else (x[..., 0::2], x[..., 1::2])
    return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-2 if halves else -1).flatten(-2).to(x.dtype)


def rotate(x: Tensor, base: float = 10000.0) -> Tensor:
    """Turn channels (2i, 2i+1) of token m in x[..., L, D] by m·base^(-2i/D)."""
    return turn(x, *rope_turns(x, x.shape[-2], 0, base))
