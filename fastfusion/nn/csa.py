"""CSA for any feature map, and MAG for skeletons."""

from typing import Any

import torch
from torch import Tensor, nn

from fastfusion import layouts, ops
from fastfusion.nn._tools import is_plain, weight_and_bias
from fastfusion.ops._checks import check_tensor


def _group_channels(channels: int, groups: int) -> int:
    if groups < 1 or channels < 1 or channels % groups:
        raise ValueError(f"channels ({channels}) must be a positive multiple of groups ({groups})")
    return channels // groups


def _check_channels(x: Tensor, channels: int) -> None:
    # The operator would take any multiple of the group size, as a different number of groups.
    check_tensor("x", x, ("B", channels, "H", "W"))


def _keeps_size(conv: Any, size: int) -> bool:
    if not is_plain(conv, nn.Conv2d):
        return False
    found = (conv.kernel_size, conv.padding, conv.stride, conv.dilation, conv.groups, conv.padding_mode)
    return found == ((size, size), (size // 2, size // 2), (1, 1), (1, 1), 1, "zeros")


def kernel_weights(conv1x1: Any, conv3x3: Any, gn: Any) -> list[Tensor] | None:
    """The weights with which `ops.csa` does all that calling these layers would, if there are any."""
    if not (_keeps_size(conv1x1, 1) and _keeps_size(conv3x3, 3) and is_plain(gn, nn.GroupNorm)):
        return None
    weights = [*weight_and_bias(conv1x1), *weight_and_bias(conv3x3), *weight_and_bias(gn)]
    has_biases = weights[1] is not None and weights[3] is not None and weights[5] is not None
    return weights if has_biases and gn.num_groups == gn.num_channels else None


class CSA(nn.Module):
    """Cross-spatial aggregation on [B,C,H,W], in any memory format.

    The weights of an EMA attention module load unchanged when `groups` equals its `factor`. While a layer is hooked,
    pruned, parametrized or replaced, the formula runs in plain PyTorch and calls it.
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
        if (weights := kernel_weights(self.conv1x1, self.conv3x3, gn := self.gn)) is None:
            return self._through_layers(x)
        return ops.csa(x, *weights, eps=gn.eps)

    def _through_layers(self, x: Tensor) -> Tensor:
        """Calls each layer once, on what an EMA module would give it."""
        height, width = x.shape[2], x.shape[3]
        g = x.reshape(x.shape[0] * self.groups, self.channels // self.groups, height, width)
        means = torch.cat([g.mean(3), g.mean(2)], dim=2).unsqueeze(3)
        gates = self.conv1x1(means).sigmoid()
        x1, x2 = self.gn(g * gates[:, :, :height] * gates[:, :, height:].transpose(2, 3)), self.conv3x3(g)
        a1, a2 = (z.mean((2, 3), keepdim=True).softmax(1) for z in (x1, x2))
        return (g * (a1 * x2 + a2 * x1).sum(1, keepdim=True).sigmoid()).reshape(x.shape).to(x.dtype)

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
