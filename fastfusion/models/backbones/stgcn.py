"""ST-GCN (Yan, Xiong and Lin, "Spatial Temporal Graph Convolutional Networks", AAAI 2018)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastfusion import layouts
from fastfusion.models.skeleton_features import with_bones_and_motion
from fastfusion.nn import BatchNormAct, ConvNormAct
from fastfusion.ops._checks import check_tensor

PARTITIONS = 3
TEMPORAL_KERNEL = 9


def spatial_partition(layout: layouts.Layout) -> Tensor:
    """[V,3,V]: each joint's mean over itself and its neighbours, split into those that are as far from the body's
    centre as it is, those that are nearer and those that are farther."""
    linked = torch.eye(layout.joints, dtype=torch.bool)
    linked[range(layout.joints), layout.parents] = True
    linked = linked | linked.T
    reached = torch.zeros(layout.joints, dtype=torch.bool)
    reached[list(layout.centre)] = True
    hops = torch.zeros(layout.joints)
    for _ in range(layout.joints):
        hops += ~reached
        reached = (linked & reached).any(1)
    outwards = hops[None, :] - hops[:, None]
    return torch.stack([outwards == 0, outwards < 0, outwards > 0], 1) * (linked / linked.sum(1, keepdim=True))[:, None]


class Block(nn.Module):
    """A graph convolution and a temporal one, on [N,C,frames,V]. One that widens its input also halves the frames."""

    def __init__(self, in_channels: int, out_channels: int, joints: int, *, first: bool) -> None:
        super().__init__()
        self.first = first
        stride = (1, 1) if first or in_channels == out_channels else (2, 1)
        self.edge_weights = nn.Parameter(torch.ones(joints, PARTITIONS, joints))
        self.spatial = ConvNormAct(PARTITIONS * in_channels, out_channels, (1, 1), 0.0, bias=False)
        self.temporal = ConvNormAct(out_channels, out_channels, (TEMPORAL_KERNEL, 1), 0.0, stride=stride, bias=False)
        self.shortcut = None if stride == (1, 1) else ConvNormAct(in_channels, out_channels, stride=stride, bias=False)

    def forward(self, x: Tensor, graph: Tensor, weight: Tensor | None) -> Tensor:
        _, channels, frames, joints = x.shape
        poses = x.permute(0, 2, 3, 1).flatten(0, 1)
        # Gathering the neighbours first leaves the three partitions side by side in the channels, with no copy.
        gathered = torch.bmm((graph * self.edge_weights).flatten(0, 1).expand(poses.shape[0], -1, -1), poses)
        gathered = gathered.view(-1, frames, joints, PARTITIONS * channels).permute(0, 3, 1, 2)
        residual = None if self.first else x if self.shortcut is None else self.shortcut(x, sample_weight=weight)
        return self.temporal(self.spatial(gathered, sample_weight=weight), residual, sample_weight=weight)


class STGCN(nn.Module):
    """From windows of a skeleton [B,T,C,window,V,P] to [B,T,out_features], as the mean over frames and persons.

    Args:
        widths: one for each block.
        keep_joints: concatenate the joints' features, so that the result says which limb moved. The classic network
            averages them.
        bones_and_motion: give the first block, beside each joint, its offset from its parent and its change to the
            window's next frame.
    """

    takes_mask = True
    graph: Tensor
    parents: Tensor | None

    def __init__(
        self,
        layout: str | layouts.Layout = "ntu25",
        in_channels: int = 3,
        widths: Sequence[int] = (64, 64, 64, 64, 128, 128, 128, 256, 256, 256),
        *,
        keep_joints: bool = True,
        bones_and_motion: bool = False,
    ) -> None:
        super().__init__()
        if not widths or min(widths) < 1:
            raise ValueError(f"widths must be one or more positive numbers, not {list(widths)}")
        layout = layouts.resolve(layout)
        self.in_channels, self.joints, self.keep_joints = in_channels, layout.joints, keep_joints
        self.out_features = widths[-1] * (layout.joints if keep_joints else 1)
        self.register_buffer("graph", spatial_partition(layout))
        self.register_buffer("parents", torch.tensor(layout.parents) if bones_and_motion else None)
        in_channels *= 3 if bones_and_motion else 1
        self.input_norm = BatchNormAct(layout.joints * in_channels)
        self.blocks = nn.ModuleList(
            Block(before, after, layout.joints, first=index == 0)
            for index, (before, after) in enumerate(zip((in_channels, *widths), widths, strict=False))
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` [B,T] keeps the windows where it is False out of the batch statistics."""
        check_tensor("x", x, ("B", "T", self.in_channels, "window", self.joints, "P"))
        if self.parents is not None:
            x = with_bones_and_motion(x, self.parents)
        _, steps, channels, frames, joints, persons = x.shape
        weight = None if mask is None else mask[..., None].expand(-1, -1, persons).flatten().float()
        x = x.permute(0, 1, 5, 3, 4, 2).reshape(-1, frames, 1, joints * channels)
        x = self.input_norm(x.permute(0, 3, 1, 2), sample_weight=weight)
        x = x.permute(0, 2, 3, 1).reshape(-1, frames, joints, channels).permute(0, 3, 1, 2)
        for block in self.blocks:
            x = block(x, self.graph, weight)
        x = x.permute(0, 2, 3, 1).unflatten(0, (-1, steps, persons))
        return x.mean((2, 3)).flatten(2) if self.keep_joints else x.mean((2, 3, 4))
