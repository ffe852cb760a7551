"""Transformer parts that can hold several independent layers, so that parallel branches share their launches."""

import torch
from torch import Tensor, nn

from fastfusion import ops


class LinearAct(nn.Module):
    """`torch.nn.Linear`, with its parameter names and initial values, and an optional GELU.

    With `stacks`, it is that many layers side by side: the input is [stacks,...,in_features].
    """

    def __init__(self, in_features: int, out_features: int, *, stacks: int | None = None, gelu: bool = False) -> None:
        super().__init__()
        self.in_features, self.out_features, self.stacks, self.gelu = in_features, out_features, stacks, gelu
        shape = (out_features,) if stacks is None else (stacks, out_features)
        bound = in_features**-0.5
        self.weight = nn.Parameter(torch.empty(*shape, in_features).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear_act(x, self.weight, self.bias, gelu=self.gelu)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, stacks={self.stacks}, gelu={self.gelu}"


class AddLayerNorm(nn.Module):
    """Adds x to a residual stream, and returns the sum's layer norm and the sum. `stacks` is as in `LinearAct`."""

    def __init__(self, channels: int, *, stacks: int | None = None, eps: float = 1e-5) -> None:
        super().__init__()
        self.channels, self.stacks, self.eps = channels, stacks, eps
        shape = (channels,) if stacks is None else (stacks, channels)
        self.weight = nn.Parameter(torch.ones(shape))
        self.bias = nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return ops.add_layer_norm(x, residual, self.weight, self.bias, eps=self.eps)

    def extra_repr(self) -> str:
        return f"{self.channels}, stacks={self.stacks}"
