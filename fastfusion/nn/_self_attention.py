"""What `BetaAttention` and `AxisAttention` share: the projections, and taking them over from PyTorch's module."""

import warnings
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import is_pruned


class SelfAttention(nn.Module):
    """One q/k/v projection in front of attention and one projection behind it."""

    def __init__(self, dim: int, heads: int, bias: bool) -> None:
        super().__init__()
        if dim < 1 or heads < 1 or dim % heads:
            raise ValueError(f"dim must be a positive multiple of heads, not {dim} with {heads} heads")
        self.dim, self.heads = dim, heads
        self.in_proj = nn.Linear(dim, 3 * dim, bias=bias)
        self.out_proj = nn.Linear(dim, dim, bias=bias)

    def project(self, x: Tensor) -> Tensor:
        """[..., dim] to packed q, k and v, [..., 3, heads, dim / heads]."""
        qkv: Tensor = self.in_proj(x)
        return qkv.unflatten(-1, (3, self.heads, self.dim // self.heads))

    @classmethod
    def _from_multihead_attention(cls, module: nn.MultiheadAttention, **options: Any) -> Self:
        if module.kdim != module.embed_dim or module.vdim != module.embed_dim:
            raise ValueError("module has its own kdim or vdim, but this is self-attention")
        if module.bias_k is not None or module.add_zero_attn:
            raise ValueError("module uses add_bias_kv or add_zero_attn, which have no counterpart here")
        if is_pruned(module):  # its weights are renewed only when it is called
            raise ValueError("module is pruned: use fastfusion.convert, or torch.nn.utils.prune.remove first")
        if module.dropout:
            warnings.warn(f"attention dropout of {module.dropout} is not carried over", stacklevel=3)
        with torch.device("meta"):
            new = cls(module.embed_dim, module.num_heads, bias=module.in_proj_bias is not None, **options)
        for layer, weight, bias in (
            (new.in_proj, module.in_proj_weight, module.in_proj_bias),
            (new.out_proj, module.out_proj.weight, module.out_proj.bias),
        ):
            for name, old in (("weight", weight), ("bias", bias)):
                setattr(layer, name, None if old is None else nn.Parameter(old.detach().clone(), old.requires_grad))
        return new.train(module.training)
