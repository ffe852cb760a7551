"""DeepConvLSTM (Ordóñez and Roggen, "Deep Convolutional and LSTM Recurrent Neural Networks for Multimodal Wearable
Activity Recognition", Sensors 2016)."""

import torch
from torch import Tensor, nn

from fastfusion.nn import ConvNormAct

KERNEL = 5


class DeepConvLSTM(nn.Module):
    """From windows of a sensor [B,T,window,channels] to [B,T,hidden].

    Four unpadded convolutions along time, shared by the channels, feed two LSTM layers. The default form has batch
    norm and a stride of 2 in the first two convolutions, and averages the LSTM's outputs. The `classic` form has
    neither, and takes the last output.
    """

    takes_mask = True

    def __init__(self, channels: int = 6, filters: int = 64, hidden: int = 128, *, classic: bool = False) -> None:
        super().__init__()
        self.channels, self.classic, self.out_features = channels, classic, hidden
        self.convolutions = nn.ModuleList(
            nn.Conv2d(inputs, filters, (KERNEL, 1))
            if classic
            else ConvNormAct(inputs, filters, (KERNEL, 1), 0.0, stride=(stride, 1), padding=(0, 0), bias=False)
            for inputs, stride in zip((1, filters, filters, filters), self.strides(classic), strict=True)
        )
        self.lstm = nn.LSTM(channels * filters, hidden, num_layers=2, batch_first=True)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @staticmethod
    def strides(classic: bool) -> tuple[int, ...]:
        return (1, 1, 1, 1) if classic else (2, 2, 1, 1)

    @classmethod
    def shortest_window(cls, classic: bool) -> int:
        window = 1
        for stride in reversed(cls.strides(classic)):
            window = (window - 1) * stride + KERNEL
        return window

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` [B,T] keeps the windows where it is False out of the batch statistics."""
        shortest = self.shortest_window(self.classic)
        if x.ndim != 4 or x.shape[2] < shortest or x.shape[3] != self.channels:
            raise ValueError(f"x must have shape [B, T, window ≥ {shortest}, {self.channels}], not {list(x.shape)}")
        steps = x.shape[1]
        weight = None if mask is None else mask.flatten().float()
        x = x.flatten(0, 1)[..., None].permute(0, 3, 1, 2)
        for convolution in self.convolutions:
            x = convolution(x).relu() if self.classic else convolution(x, sample_weight=weight)
        # Autocast may run cuDNN's LSTM in float16 whatever was asked for, where unscaled gradients underflow.
        with torch.autocast(x.device.type, enabled=False):
            outputs, _ = self.lstm(x.permute(0, 2, 3, 1).flatten(2).to(next(self.lstm.parameters()).dtype))
        return (outputs[:, -1] if self.classic else outputs.mean(1)).unflatten(0, (-1, steps))
