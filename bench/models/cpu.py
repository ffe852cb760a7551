"""MAFormer's training step on a CPU, against the literal formulas in the same precision."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.harness.results import OURS, Row, WrongResultError
from bench.harness.timing import wall_times
from bench.harness.training import Training, judge
from fastfusion import models, use_backend
from fastfusion.nn import CSA, MAG, ConvNormAct
from fastfusion.runtime.hardware import choose_dtype

CPU, CLASSES = torch.device("cpu"), 60
PROBLEMS: dict[str, tuple[tuple[int, ...], str, dict[str, Any]]] = {
    "widths 32, 64 at 16×3×24×20×1": ((16, 3, 24, 20, 1), "kinect20", {"widths": (32, 64)}),
    "widths 32, 64, 64, 128 at 8×3×48×17×1": ((8, 3, 48, 17, 1), "coco17", {"widths": (32, 64, 64, 128)}),
    "full model at 2×3×120×25×2": ((2, 3, 120, 25, 2), "ntu25", {}),
}
PEERS = ("literal, channels-first", "literal, channels-last")


def _channels_first(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(x if x is None else x.contiguous() for x in arguments)


def _training(name: str, initial: nn.Module, x: Tensor, labels: Tensor, dtype: torch.dtype) -> Training:
    model = copy.deepcopy(initial)
    for module in model.modules():
        if "channels-first" in name and isinstance(module, CSA | MAG | ConvNormAct):
            module.register_forward_pre_hook(_channels_first)
    return Training(model, use_backend("auto" if name == OURS else "reference")(partial(model, x)), labels, dtype)


def measure(match: str = "", peers: bool = True) -> Iterator[Row]:
    for label, (shape, layout, options) in PROBLEMS.items():
        if match not in label:
            continue
        torch.manual_seed(0)
        model, x = models.MAFormer(CLASSES, layout, **options), torch.randn(shape)
        training = partial(_training, initial=model, x=x, labels=torch.randint(CLASSES, shape[:1]))
        truth = training(PEERS[1], dtype=torch.float32).outcome()
        for dtype in dict.fromkeys((torch.float32, choose_dtype("auto", CPU))):
            plain, steps, notes = training(PEERS[1], dtype=dtype).outcome(), {}, {}
            for name in (OURS, *(PEERS if peers else ())):
                contender = training(name, dtype=dtype)
                right, notes[name] = judge(contender.outcome(), plain, truth)
                if not right:
                    raise WrongResultError(f"{name} gives a wrong result on {label}: {notes[name]}")
                steps[name] = contender.step()
            problem = f"{label}, {str(dtype).removeprefix('torch.')}"
            for name, time in wall_times(steps, 5, 1).items():
                yield Row("cpu", problem, name, time / 1e3, "ms", note=notes[name])
