"""ST-GCN (Yan, Xiong and Lin, "Spatial Temporal Graph Convolutional Networks", AAAI 2018)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fastfusion.models.graph_network import PARTITIONS, GraphNetwork, GraphSettings
from fastfusion.models.registry import register_skeleton_model
from fastfusion.nn import ConvNormAct

if TYPE_CHECKING:
    from fastfusion.data import ClipFormat

TEMPORAL_KERNEL = 9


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


class STGCN(GraphNetwork):
    """Each block mixes a joint with its neighbours on the skeleton, and then convolves along time."""

    graph: Tensor

    def _build_blocks(self, graph: Tensor, widths: Sequence[int]) -> nn.ModuleList:
        self.register_buffer("graph", graph)
        return nn.ModuleList(Block(*pair, len(graph), first=index == 0) for index, pair in enumerate(pairwise(widths)))

    def _run_blocks(self, x: Tensor, weight: Tensor | None) -> Tensor:
        x = x.permute(0, 3, 1, 2)
        for block in self.blocks:
            x = block(x, self.graph, weight)
        return x.permute(0, 2, 3, 1)


@register_skeleton_model("stgcn")
def build_stgcn(classes: int, format: "ClipFormat", settings: GraphSettings) -> STGCN:
    return STGCN(classes, format.body, in_channels=len(format.channels), **vars(settings))
