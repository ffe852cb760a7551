"""Batch norm with its residual and activation, alone or behind a convolution."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_weights

from fastfusion import ops
from fastfusion.nn._twice import twice
from fastfusion.ops._checks import autocast
from fastfusion.ops.batch_norm_act import Norm, normalise
from fastfusion.ops.fusions.normalise_twice import normalise_twice
from fastfusion.shapes import channels_last


class BatchNormAct(nn.Module):
    """`ops.batch_norm_act` on [B,C,...]. Its state loads from and into `torch.nn.BatchNorm1d`, 2d and 3d."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    # Not a subclass of torch's batch norm: tools that replace those would silently drop the activation.
    def __init__(self, channels: int, negative_slope: float = 1.0, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__()
        self.negative_slope, self.eps, self.momentum = negative_slope, eps, momentum
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))
        self.register_buffer("num_batches_tracked", torch.tensor(0))

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        input_bias: Tensor | None = None,
        sample_weight: Tensor | None = None,
    ) -> Tensor:
        return normalise(x, residual, self.arguments(input_bias, sample_weight))

    def twice(self, x: Tensor, residual: Tensor | None = None, **options: Tensor | None) -> tuple[Tensor, Tensor]:
        """`forward` for two consumers, whose gradients then need no pass of their own to be added."""
        return normalise_twice(x, residual, self.arguments(**options))

    def arguments(self, input_bias: Tensor | None = None, sample_weight: Tensor | None = None) -> Norm:
        state = (self.running_mean, self.running_var, self.weight, self.bias, self.training)
        options = (self.momentum, self.eps, self.negative_slope, input_bias, sample_weight)
        return Norm(*state, *options, self.num_batches_tracked)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, negative_slope={self.negative_slope}, eps={self.eps}, momentum={self.momentum}"


class ConvNormAct(nn.Module):
    """A 2D convolution, then `BatchNormAct`, which also applies its bias. The default padding keeps the size."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: tuple[int, int] = (1, 1),
        negative_slope: float = 1.0,
        *,
        stride: tuple[int, int] = (1, 1),
        padding: tuple[int, int] | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.negative_slope = negative_slope
        padding = (kernel[0] // 2, kernel[1] // 2) if padding is None else padding
        self.conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, bias=bias)
        self.norm: BatchNormAct | None = BatchNormAct(out_channels, negative_slope)

    def forward(self, x: Tensor, residual: Tensor | None = None, *, sample_weight: Tensor | None = None) -> Tensor:
        y = self._convolve(x)
        if self.norm is None:
            return ops.bias_act(y, self.conv.bias, residual=residual, negative_slope=self.negative_slope)
        return self.norm(y, residual, input_bias=self.conv.bias, sample_weight=sample_weight)

    def twice(
        self, x: Tensor, residual: Tensor | None = None, *, sample_weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """See `BatchNormAct.twice`."""
        if self.norm is None:
            y = self.forward(x, residual)
            return y, y
        return twice(self.norm, self._convolve(x), residual, input_bias=self.conv.bias, sample_weight=sample_weight)

    def _convolve(self, x: Tensor) -> Tensor:
        weight: Tensor = self.conv.weight
        if channels_last(x) and not weight.is_contiguous(memory_format=torch.channels_last):
            # One copy, where autocast and then each pass of the convolution would make their own.
            weight = autocast(weight, torch.channels_last)
        return F.conv2d(x, weight, None, self.conv.stride, self.conv.padding)

    def fold_batch_norm(self) -> None:
        """Move the running statistics into the convolution's weights, for inference."""
        if (norm := self.norm) is not None:
            weight, self.conv.bias = fuse_conv_bn_weights(
                self.conv.weight, self.conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
            self.conv.weight, self.norm = weight, None


def fold_batch_norms(model: nn.Module) -> None:
    """Fold every `ConvNormAct` of a model, in place."""
    for module in list(model.modules()):
        if isinstance(module, ConvNormAct):
            module.fold_batch_norm()
