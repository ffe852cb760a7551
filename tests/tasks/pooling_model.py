"""A whole plug-in: a skeleton model from torch's own modules, which knows nothing else of fastfusion."""

from dataclasses import dataclass

from torch import nn

from fastfusion.models import register_skeleton_model


@dataclass(frozen=True)
class PoolingSettings:
    width: int = 32


class Pooling(nn.Module):
    def __init__(self, classes, channels, width):
        super().__init__()
        self.body = nn.Sequential(nn.BatchNorm1d(channels), nn.Conv1d(channels, width, 3, padding=1), nn.ReLU())
        self.last = nn.Linear(width, classes)

    def forward(self, x):
        return self.last(self.body(x.sum(4).transpose(2, 3).flatten(1, 2)).mean(2))


@register_skeleton_model("pooling", head="last")
def build(classes, format, settings: PoolingSettings):
    return Pooling(classes, len(format.channels) * format.layout.joints, settings.width)
