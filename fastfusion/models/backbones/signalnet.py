"""A sensor backbone that reads a clip at two scales: the course of the whole, and the texture of its parts."""

import torch
from torch import Tensor, nn

from fastfusion.nn import BatchNormAct, ConvNormAct

LAGS = (1, 2, 4, 8, 16, 32)
FILTER_LENGTH, FILTER_STRIDE = 17, 4
QUIET = 1e-3  # in standard deviations of a channel: what is fainter than this counts as still
MIDDLE_RUNS, RUN_LENGTH = 4, 8
KERNEL = 5
SHORTEST_WINDOW = LAGS[-1] + 1
OVERVIEW_STRIDE = 4


class Texture(nn.Module):
    """From windows [B,T,window,C] to [B,T,width], by each window's level and its energy in many bands.

    Energies enter as logarithms, so the sway of someone who stands still is as legible as a stride. They ignore
    phase, so a periodic signal looks the same wherever a window falls.
    """

    def __init__(self, channels: int, filters: int, width: int) -> None:
        super().__init__()
        self.bank = nn.Conv2d(channels, filters, (1, FILTER_LENGTH), (1, FILTER_STRIDE), bias=False)
        measures = 2 * (channels * (1 + len(LAGS) + MIDDLE_RUNS) + filters)
        self.norm = BatchNormAct(measures)
        self.mix = ConvNormAct(measures, width, (1, 1), 0.0, bias=False)

    def forward(self, windows: Tensor, weight: Tensor | None) -> Tensor:
        signals = windows.transpose(2, 3).contiguous()
        level = signals.mean(3)
        start = (signals.shape[3] - MIDDLE_RUNS * RUN_LENGTH) // 2
        middle = signals.narrow(3, start, MIDDLE_RUNS * RUN_LENGTH).unflatten(3, (MIDDLE_RUNS, RUN_LENGTH)).mean(4)
        changes = [(signals[..., lag:] - signals[..., :-lag]).abs().mean(3) for lag in LAGS]
        # The level goes before autocast rounds the samples, or gravity would drown a faint movement.
        bands = self.bank((windows - level[:, :, None]).permute(0, 3, 1, 2)).abs().mean(3).transpose(1, 2)
        energies = (torch.cat([*changes, bands.to(level.dtype)], 2) + QUIET).log()
        own = torch.cat([level, middle.flatten(2), energies], 2)
        measures = torch.cat([own, own.mean(1, keepdim=True).expand_as(own)], 2)
        return _as_sequence(self.mix(self.norm(_as_row(measures), sample_weight=weight), sample_weight=weight))


class Course(nn.Module):
    """From a clip's overview [B,T,samples,C] to [B,T,2·width], by convolutions over all of it."""

    def __init__(self, channels: int, filters: int, width: int) -> None:
        super().__init__()
        self.halvings = nn.ModuleList(
            ConvNormAct(before, after, (1, KERNEL), 0.0, stride=(1, 2), bias=False)
            for before, after in ((channels, filters), (filters, width))
        )
        self.blocks = nn.ModuleList(ConvNormAct(width, width, (1, KERNEL), 0.0, bias=False) for _ in range(2))

    def forward(self, overview: Tensor, weight: Tensor | None) -> Tensor:
        x = _as_row(overview.flatten(1, 2))
        for halving in self.halvings:
            x = halving(x, sample_weight=weight)
        for block in self.blocks:
            x = block(x, x, sample_weight=weight)
        x = _as_sequence(x).unflatten(1, (overview.shape[1], -1))
        return torch.cat([x.mean(2), x.amax(2)], 2)


class SignalNet(nn.Module):
    """From a standardised signal [B,T,window + overview,channels] to [B,T,out_features].

    Each step holds a window at the signal's own rate, of any length from `SHORTEST_WINDOW`. After it come `overview`
    samples spread evenly over the step's share of the clip, as `MultimodalSampler` gives them. One branch reads the
    windows and another the overview, if there is one. A step's features depend on the other steps.

    Args:
        filters: the width of the overview's first convolution. The windows pass through twice as many filters.
        hidden: each branch gives twice as many features.
    """

    takes_mask = True

    def __init__(self, channels: int = 6, filters: int = 32, hidden: int = 64, *, overview: int = 16) -> None:
        super().__init__()
        if overview < 0 or overview % OVERVIEW_STRIDE:
            raise ValueError(f"overview must be 0 or a positive multiple of {OVERVIEW_STRIDE}, not {overview}")
        self.channels, self.overview = channels, overview
        self.texture = Texture(channels, 2 * filters, 2 * hidden)
        self.course = Course(channels, filters, hidden) if overview else None
        self.voting_branches = [2 * hidden] * (2 if overview else 1)
        self.out_features = sum(self.voting_branches)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` [B,T] keeps the clips in which no step is present out of the batch statistics."""
        shortest = SHORTEST_WINDOW + self.overview
        if x.ndim != 4 or x.shape[2] < shortest or x.shape[3] != self.channels:
            raise ValueError(f"x must have shape [B, T, samples ≥ {shortest}, {self.channels}], not {list(x.shape)}")
        weight = None if mask is None else mask.any(1).float()
        windows, overview = x.split([x.shape[2] - self.overview, self.overview], 2)
        texture = self.texture(windows, weight)
        return texture if self.course is None else torch.cat([texture, self.course(overview, weight)], 2)


def _as_row(x: Tensor) -> Tensor:
    """[B,L,C] as an image [B,C,1,L]. A CPU convolves a row two to four times as fast as a column."""
    return x[:, None].permute(0, 3, 1, 2)


def _as_sequence(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1, 2)
