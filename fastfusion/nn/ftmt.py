"""UCFFormer's encoder: the Factorized Time-Modality Transformer."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastfusion import ops
from fastfusion.nn._tools import where_present
from fastfusion.nn.stacked import AddLayerNorm, LinearAct
from fastfusion.ops._checks import check_tensor
from fastfusion.ops.fusions.side_by_side import add_side_by_side
from fastfusion.ops.fusions.stacked_axis_attention import stacked_axis_attention
from fastfusion.settings import check_choice

torch.fx.wrap("where_present")

Fusion = Literal["simultaneous", "sequential", "full", "none"]
Axis = Literal["time", "modality"]


class EncoderLayer(nn.Module):
    """One pre-norm layer for each of `axes`, side by side, on [len(axes),B,N,T,dim].

    A layer takes and returns the residual stream together with the update that is still to be added to it, because
    that addition is fused into the next norm.
    """

    def __init__(self, dim: int, heads: int, axes: Sequence[Axis]) -> None:
        super().__init__()
        self.heads, self.axes = heads, tuple(axes)
        stacks = len(axes)
        self.attention_norm = AddLayerNorm(dim, stacks=stacks)
        self.qkv = LinearAct(dim, 3 * dim, stacks=stacks)
        self.attention_out = LinearAct(dim, dim, stacks=stacks)
        self.feed_forward_norm = AddLayerNorm(dim, stacks=stacks)
        self.feed_forward_in = LinearAct(dim, dim, stacks=stacks, gelu=True)
        self.feed_forward_out = LinearAct(dim, dim, stacks=stacks)

    def forward(self, update: Tensor, stream: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        normed, stream = self.attention_norm(update, stream)
        attended = self._attend(self.qkv(normed).unflatten(-1, (3, self.heads, -1)), mask).flatten(-2)
        normed, stream = self.feed_forward_norm(self.attention_out(attended), stream)
        return self.feed_forward_out(self.feed_forward_in(normed)), stream

    def _attend(self, qkv: Tensor, mask: Tensor | None) -> Tensor:
        if len(self.axes) == 1:  # views, so that plain PyTorch copies nothing either
            return ops.axis_attention_packed(qkv.squeeze(0), self.axes[0], mask=mask).unsqueeze(0)
        return stacked_axis_attention(qkv, self.axes, mask)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, axes={self.axes}"


class FTMT(nn.Module):
    """Self-attention over the tokens z [B,N,T,dim] of N modalities and T steps, one axis at a time.

    Args:
        layers: the number of time layers, and also of modality layers.
        steps: T, the length of the learned position table.
        fusion: "simultaneous" runs the modality layers on z and the time layers on z + position, and projects their
            concatenated results. "sequential" alternates time and modality layers on z + position. "full" attends
            over all N·T tokens in twice `layers` layers. All three add z at the end. "none" returns z.
        modalities: N, where it is known. With one modality there are only the time layers.
    """

    def __init__(
        self,
        dim: int = 512,
        heads: int = 8,
        layers: int = 4,
        steps: int = 8,
        *,
        fusion: Fusion = "simultaneous",
        modalities: int | None = None,
    ) -> None:
        super().__init__()
        check_choice("fusion", fusion, get_args(Fusion))
        for name, size in (("dim", dim), ("heads", heads), ("layers", layers), ("steps", steps)):
            if size < 1:
                raise ValueError(f"{name} must be at least 1, not {size}")
        if dim % heads:
            raise ValueError(f"heads must divide dim, but {heads} does not divide {dim}")
        self.dim, self.steps, self.fusion, self.modalities = dim, steps, fusion, modalities
        plans: dict[str, list[list[Axis]]] = {
            "simultaneous": [["time", "modality"]],
            "sequential": [["time"], ["modality"]],
            "full": [["time"], ["time"]],
            "none": [],
        }
        plan: list[list[Axis]] = [["time"]] if modalities == 1 and fusion != "none" else plans[fusion]
        self.layers = nn.ModuleList(EncoderLayer(dim, heads, axes) for axes in plan * layers)
        self.position = nn.Parameter(0.02 * torch.randn(steps, dim)) if plan else None
        self.merge = LinearAct(2 * dim, dim) if plan == plans["simultaneous"] else None

    def forward(self, z: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` is bool [B,N,T], True where a token is present. Absent ones affect nothing and come out as zeros."""
        check_tensor("z", z, ("B", self.modalities or "N", self.steps, self.dim))
        if mask is not None:
            check_tensor("mask", mask, z.shape[:3], like=z, dtype=torch.bool)
        z = where_present(z, mask)
        return z if self.position is None else where_present(z + self._encode(z, self.position, mask), mask)

    def _encode(self, z: Tensor, position: Tensor, mask: Tensor | None) -> Tensor:
        position = position.to(z.dtype)  # the residual stream keeps z's dtype
        positions = position[None] if self.merge is None else F.pad(position[None], (0, 0, 0, 0, 0, 1))
        shape = positions.shape[:1] + z.shape
        update, stream = z.expand(shape), positions[:, None, None].expand(shape)
        if self.fusion == "full":
            update, stream = (x.flatten(2, 3).unsqueeze(2) for x in (update, stream))
            mask = None if mask is None else mask.flatten(1).unsqueeze(1)
        for layer in self.layers:
            update, stream = layer(update, stream, mask)
        if self.merge is None:
            return (stream + update).reshape(z.shape)
        return self.merge(add_side_by_side(stream, update))

    def extra_repr(self) -> str:
        return f"fusion={self.fusion!r}"
