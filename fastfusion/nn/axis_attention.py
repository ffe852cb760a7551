"""Multi-head self-attention along time or along modality."""

from typing import Self

import torch
from torch import Tensor, nn

from fastfusion import ops
from fastfusion.nn._self_attention import SelfAttention
from fastfusion.nn._tools import where_present
from fastfusion.ops._checks import check_tensor
from fastfusion.ops.axis_attention import LAYOUTS
from fastfusion.settings import check_choice

torch.fx.wrap("where_present")


class AxisAttention(SelfAttention):
    """Self-attention on [B,N,T,dim], along `axis`: "time" (within a modality) or "modality" (within a step)."""

    def __init__(self, dim: int, heads: int, axis: str, *, bias: bool = True) -> None:
        super().__init__(dim, heads, bias)
        check_choice("axis", axis, LAYOUTS)
        self.axis = axis

    @classmethod
    def from_multihead_attention(cls, module: nn.MultiheadAttention, axis: str = "time") -> Self:
        """A module with a copy of the weights, which does along `axis` what `module` does along its sequence."""
        return cls._from_multihead_attention(module, axis=axis)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` is bool [B,N,T], True for the tokens that are present. The others may hold NaN, and give zeros."""
        check_tensor("x", x, ("B", "N", "T", self.dim))
        if mask is not None:
            check_tensor("mask", mask, x.shape[:3], like=x, dtype=torch.bool)
        x = where_present(x, mask)  # a NaN would reach the projection's gradient
        out: Tensor = self.out_proj(ops.axis_attention_packed(self.project(x), self.axis, mask=mask).flatten(-2))
        return where_present(out, mask)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, axis={self.axis!r}"
