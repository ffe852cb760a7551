"""CSA for any feature map, and MAG for skeletons."""

import torch
from torch import Tensor, nn

from fastfusion import layouts, ops


def _group_channels(channels: int, groups: int) -> int:
    if groups < 1 or channels < 1 or channels % groups:
        raise ValueError(f"channels ({channels}) must be a positive multiple of groups ({groups})")
    return channels // groups


def _check_channels(x: Tensor, channels: int) -> None:
    # The operator would take any multiple of the group size, as a different number of groups.
    if x.ndim != 4 or x.shape[1] != channels:
        raise ValueError(f"x must have shape [B, {channels}, H, W], not {list(x.shape)}")


class CSA(nn.Module):
    """Cross-spatial aggregation on [B,C,H,W], in any memory format.

    The weights of an EMA attention module load unchanged when `groups` equals its `factor`.
    """

    def __init__(self, channels: int, groups: int = 16) -> None:
        super().__init__()
        c = _group_channels(channels, groups)
        self.channels, self.groups = channels, groups
        self.conv1x1 = nn.Conv2d(c, c, 1)
        self.conv3x3 = nn.Conv2d(c, c, 3, padding=1)
        self.gn = nn.GroupNorm(c, c)

    def weights(self) -> list[Tensor]:
        """The parameters in the order that `ops.csa` takes them."""
        return [getattr(layer, name) for layer in (self.conv1x1, self.conv3x3, self.gn) for name in ("weight", "bias")]

    def forward(self, x: Tensor) -> Tensor:
        _check_channels(x, self.channels)
        return ops.csa(x, *self.weights(), eps=self.gn.eps)

    def extra_repr(self) -> str:
        return f"{self.channels}, groups={self.groups}"


class MAG(nn.Module):
    """One CSA for each body part, on [B,C,S,6V] with token = frame·V + joint.

    Joints must be sorted by body part: position i holds the layout's joint `joint_order[i]`.
    Each parameter joins the parts' weights along its first axis.
    """

    def __init__(self, channels: int, layout: "str | layouts.Layout", groups: int = 16) -> None:
        super().__init__()
        layout = layouts.resolve(layout)
        self.channels, self.groups = channels, groups
        self.parts = tuple(len(part) for part in layout.parts)
        self.joint_order = layout.part_order
        by_part = [CSA(channels, groups).weights() for _ in self.parts]
        # Joined, not stacked: `module.to(memory_format=torch.channels_last)` fails on a five-dimensional weight.
        joined = [nn.Parameter(torch.cat(weights).detach()) for weights in zip(*by_part, strict=True)]
        self.conv1x1_weight, self.conv1x1_bias, self.conv3x3_weight, self.conv3x3_bias = joined[:4]
        self.gn_weight, self.gn_bias = joined[4:]

    def weights(self) -> list[Tensor]:
        """The parameters as `ops.mag` takes them."""
        convolutions = (self.conv1x1_weight, self.conv1x1_bias, self.conv3x3_weight, self.conv3x3_bias)
        return [weight.unflatten(0, (len(self.parts), -1)) for weight in (*convolutions, self.gn_weight, self.gn_bias)]

    def forward(self, x: Tensor) -> Tensor:
        _check_channels(x, self.channels)
        return ops.mag(x, self.parts, *self.weights())

    def extra_repr(self) -> str:
        return f"{self.channels}, parts={self.parts}, groups={self.groups}"
