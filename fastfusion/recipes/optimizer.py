"""The optimiser and its learning-rate schedule."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from fastfusion.settings import Count, Fraction, Idle, NonNegative, Positive, Settings

# For the keys that a recipe leaves out, so that changing only the name gives a sensible optimiser.
USUAL = {"sgd": {"lr": 0.1, "weight_decay": 5e-4}, "adamw": {"lr": 0.005, "weight_decay": 0.05}}


@dataclass(frozen=True)
class OptimizerSettings(Settings):
    name: Literal["sgd", "adamw"] = "sgd"
    lr: Positive = math.nan
    momentum: Fraction = 0.9
    nesterov: bool = True
    weight_decay: NonNegative = math.nan
    clip_norm: Positive | None = None
    warmup_epochs: NonNegative = 0.0
    schedule: Literal["cosine", "step", "constant"] = "cosine"
    milestones: tuple[Count, ...] = ()

    def __post_init__(self) -> None:
        for key, value in USUAL.get(self.name, {}).items():
            if getattr(self, key) is math.nan:
                object.__setattr__(self, key, value)
        super().__post_init__()

    def idle_keys(self) -> Iterator[Idle]:
        if self.schedule != "step":
            yield Idle("milestones", 'unless schedule is "step"', ("schedule",))
        elif not self.milestones:
            yield Idle("schedule", "without milestones", neutral="constant")
        if self.name != "sgd":
            yield Idle("nesterov", 'unless name is "sgd"', ("name",))


def build_optimizer(
    settings: OptimizerSettings, parameters: list[torch.nn.Parameter], rate: torch.Tensor
) -> torch.optim.Optimizer:
    """A fused optimiser that reads its learning rate from the tensor `rate`, so that a CUDA graph follows changes."""
    if settings.name == "adamw":
        return torch.optim.AdamW(
            parameters,
            rate,
            betas=(settings.momentum, 0.999),
            weight_decay=settings.weight_decay,
            fused=True,
            capturable=rate.is_cuda,
        )
    optimizer = torch.optim.SGD(
        parameters,
        rate,
        momentum=settings.momentum,
        nesterov=settings.nesterov and settings.momentum > 0,
        weight_decay=settings.weight_decay,
        fused=True,
    )
    # Fused SGD leaves its buffers uninitialised if loss scaling skips the first step.
    for parameter in parameters if settings.momentum else ():
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def learning_rate(settings: OptimizerSettings, step: int, steps_per_epoch: int, epochs: int) -> float:
    """The rate for a step counted from 0. Warm-up is linear, and takes at most half of the run."""
    steps = steps_per_epoch * epochs
    warmup = min(round(settings.warmup_epochs * steps_per_epoch), steps // 2)
    if step < warmup:
        return settings.lr * (step + 1) / warmup
    if settings.schedule == "cosine":
        return settings.lr * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    if settings.schedule == "step":
        return settings.lr * 0.1 ** sum(step // steps_per_epoch >= milestone for milestone in settings.milestones)
    return settings.lr
