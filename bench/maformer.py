"""MAFormer's whole training step in bfloat16: forward, loss, backward and Nesterov SGD."""

import copy
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.problem import TOLERANCE, relative_error
from bench.results import OURS, Row
from bench.timing import Work, capture, device_times, peak_mib
from fastfusion import models, use_backend
from fastfusion.reference.csa_collapsed import collapsed_csa

SHAPE, CLASSES = (32, 3, 120, 25, 2), 60
PROBLEM = "×".join(map(str, SHAPE))
PEERS = ("eager + graph", "compiled + graph", "compiled, collapsed CSA + graph")


def _gradients(model: nn.Module, forward: Callable[[], Tensor], labels: Tensor, half: bool = True) -> list[Tensor]:
    """The logits, and the gradient of all the weights as one vector."""
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=half):
        logits = forward()
    F.cross_entropy(logits.float(), labels).backward()
    return [
        logits.detach(),
        torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]),
    ]


def training_step(model: nn.Module, forward: Callable[[], Tensor], labels: Tensor) -> Work:
    optimiser = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, weight_decay=5e-4, nesterov=True, fused=True)

    def step() -> None:
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(forward().float(), labels)
        loss.backward()
        optimiser.step()

    return step


def measure(match: str = "", peers: bool = True, timed: bool = True) -> Iterator[Row]:
    """Here `match` picks among the peers, so that their compiles can run in separate processes."""
    if not torch.cuda.is_available():
        yield Row("maformer", PROBLEM, "", None, note="needs a GPU")
        return
    torch.manual_seed(0)
    initial = models.MAFormer(CLASSES).cuda()
    x, labels = torch.randn(SHAPE, device="cuda"), torch.randint(CLASSES, SHAPE[:1], device="cuda")
    with use_backend("reference"):
        truth = _gradients(oracle := copy.deepcopy(initial), lambda: oracle(x), labels, half=False)
    torch.cuda.empty_cache()

    works, memory, notes = {}, {}, {}
    for name in (OURS, *(peer for peer in PEERS if peers and match in peer)):
        model = copy.deepcopy(initial)
        forward = partial(torch.compile(model, dynamic=False) if "compiled" in name else model, x)
        with ExitStack() as stack:
            stack.enter_context(use_backend("fused" if name == OURS else "reference"))
            if "collapsed" in name:
                stack.enter_context(mock.patch.object(sys.modules["fastfusion.ops.csa"], "literal_csa", collapsed_csa))
            start = time.perf_counter()
            logits, gradient = _gradients(model, forward, labels)
            errors = relative_error([logits], truth[:1]), relative_error([gradient], truth[1:])
            notes[name] = f"first step {time.perf_counter() - start:.0f} s; errors {errors[0]:.3f}, {errors[1]:.3f}"
            if errors[0] > TOLERANCE or errors[1] > 3 * TOLERANCE:  # rounding grows on the way back through 8 blocks
                raise ValueError(f"{name} gives a wrong result: {notes[name]}")
            step = training_step(model, forward, labels)
            if timed:
                memory[name], works[name] = peak_mib(step), capture(step)
        torch.cuda.empty_cache()
    for name, microseconds in device_times(works, rounds=10).items():
        yield Row("maformer", PROBLEM, name, microseconds / 1e3, "ms", memory[name], note=notes[name])
