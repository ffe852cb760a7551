"""EMA attention with the layers and the steps that its users run, and a small detector's backbone around it."""

import torch
from torch import Tensor, nn


class EMA(nn.Module):
    def __init__(self, channels: int, factor: int = 8) -> None:
        super().__init__()
        self.groups, c = factor, channels // factor
        self.conv1x1, self.conv3x3, self.gn = nn.Conv2d(c, c, 1), nn.Conv2d(c, c, 3, padding=1), nn.GroupNorm(c, c)
        self.pool_h, self.pool_w, self.agp = map(nn.AdaptiveAvgPool2d, ((None, 1), (1, None), (1, 1)))
        self.softmax = nn.Softmax(-1)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2], x.shape[3]
        g = x.reshape(x.shape[0] * self.groups, -1, height, width)
        lines = self.conv1x1(torch.cat([self.pool_h(g), self.pool_w(g).transpose(2, 3)], 2))
        rows, columns = lines.split([height, width], 2)
        x1, x2 = self.gn(g * rows.sigmoid() * columns.transpose(2, 3).sigmoid()), self.conv3x3(g)
        logits = self.shares(x1) @ x2.flatten(2) + self.shares(x2) @ x1.flatten(2)
        return (g * logits.unflatten(2, (height, width)).sigmoid()).reshape(x.shape)

    def shares(self, z: Tensor) -> Tensor:
        return self.softmax(self.agp(z).flatten(1).unsqueeze(1))


def ema_network(widths: tuple[int, ...], classes: int = 10) -> nn.Sequential:
    """Each stage halves the image, as YOLO's do, and all but the first end in an EMA module."""
    layers: list[nn.Module] = []
    for stage, (before, width) in enumerate(zip((3, *widths), widths, strict=False)):
        layers += [nn.Conv2d(before, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width), nn.SiLU()]
        layers += [EMA(width)] if stage else []
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes))
