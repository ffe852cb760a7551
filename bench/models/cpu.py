"""MAFormer's training step on a CPU, against the literal formulas in the same precision."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.harness.problem import relative_error
from bench.harness.results import OURS, Row
from bench.harness.timing import Work, wall_times
from fastfusion import models, use_backend
from fastfusion.nn import CSA, MAG, ConvNormAct
from fastfusion.runtime.hardware import arithmetic, choose_dtype

CPU, CLASSES = torch.device("cpu"), 60
PROBLEMS: dict[str, tuple[tuple[int, ...], str, dict[str, Any]]] = {
    "widths 32, 64 at 16×3×24×20×1": ((16, 3, 24, 20, 1), "kinect20", {"widths": (32, 64)}),
    "widths 32, 64, 64, 128 at 8×3×48×17×1": ((8, 3, 48, 17, 1), "coco17", {"widths": (32, 64, 64, 128)}),
    "full model at 2×3×120×25×2": ((2, 3, 120, 25, 2), "ntu25", {}),
}
PEERS = ("literal, channels-first", "literal, channels-last")


def _channels_first(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(x if x is None else x.contiguous() for x in arguments)


def _prepare(name: str, initial: nn.Module, x: Tensor, labels: Tensor, dtype: torch.dtype) -> tuple[Work, list[Tensor]]:
    """The step, and the logits and gradient that it starts from."""
    model = copy.deepcopy(initial)
    for module in model.modules():
        if "channels-first" in name and isinstance(module, CSA | MAG | ConvNormAct):
            module.register_forward_pre_hook(_channels_first)
    optimiser = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, weight_decay=5e-4, nesterov=True, fused=True)

    def differentiate() -> Tensor:
        optimiser.zero_grad()
        with use_backend("auto" if name == OURS else "reference"), arithmetic(CPU, dtype):
            logits = model(x)
        F.cross_entropy(logits.float(), labels).backward()
        return logits.detach()

    def step() -> None:
        differentiate()
        optimiser.step()

    logits = differentiate()
    return step, [
        logits,
        torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]),
    ]


def measure(match: str = "", peers: bool = True) -> Iterator[Row]:
    for label, (shape, layout, options) in PROBLEMS.items():
        if match not in label:
            continue
        torch.manual_seed(0)
        model, x = models.MAFormer(CLASSES, layout, **options), torch.randn(shape)
        prepare = partial(_prepare, initial=model, x=x, labels=torch.randint(CLASSES, shape[:1]))
        truth = prepare(PEERS[1], dtype=torch.float32)[1]
        for dtype in dict.fromkeys((torch.float32, choose_dtype("auto", CPU))):
            prepared = {name: prepare(name, dtype=dtype) for name in (OURS, *(PEERS if peers else ()))}
            errors = {name: relative_error(result, truth) for name, (_, result) in prepared.items()}
            if peers and errors[OURS] > 1.5 * errors[PEERS[1]] + 0.01:
                raise ValueError(f"{label}: wrong result, with a relative error of {errors[OURS]:.2g}")
            problem = f"{label}, {str(dtype).removeprefix('torch.')}"
            for name, time in wall_times({name: step for name, (step, _) in prepared.items()}, 5, 1).items():
                yield Row("cpu", problem, name, time / 1e3, "ms", note=f"off by {errors[name]:.2%}")
