"""MAFormer's whole training step in bfloat16: forward, loss, backward and Nesterov SGD."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from bench._plain import tuned_plain_attention
from bench.problem import relative_error
from bench.results import OURS, Row
from bench.timing import Work, capture, device_times, peak_mib
from fastfusion import models, use_backend

SHAPE, CLASSES = (32, 3, 120, 25, 2), 60
PROBLEM = "×".join(map(str, SHAPE))
SKIPPING = f"{OURS}, NTU-60's mix of bodies"
# Compiling the whole model takes minutes; by block, equal blocks share one compile.
PEERS = (
    "eager + graph",
    "compiled whole + graph",
    "compiled by block + graph",
)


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


def _with_absent_bodies(x: Tensor) -> tuple[Tensor, int]:
    """NTU-60's mix, where 11 clips in 60 have a second person; and the bound that training would pass for it."""
    pairs, x = round(len(x) * 11 / 60), x.clone()
    x[pairs:, ..., 1] = 0
    return x, models.round_up_bodies(len(x) + pairs, 2 * len(x))


def _plain(model: nn.Module, x: Tensor, labels: Tensor, half: bool) -> list[Tensor]:
    model = copy.deepcopy(model)
    for block in model.get_submodule("blocks").children():  # float32 activations would take 25 GiB
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    with use_backend("reference"):
        return _gradients(model, lambda: model(x), labels, half)


def _check(name: str, result: list[Tensor], plain: list[Tensor], truth: list[Tensor]) -> str:
    """At random weights, rounding grows through eight blocks; so the bound is what eager bfloat16 itself loses."""
    errors, usual = ([relative_error([a], [b]) for a, b in zip(got, truth, strict=True)] for got in (result, plain))
    note = f"logits off by {errors[0]:.1%} (eager {usual[0]:.1%}), gradient by {errors[1]:.1%} (eager {usual[1]:.1%})"
    if any(error > 1.5 * loss + 0.01 for error, loss in zip(errors, usual, strict=True)):
        note = f"{name} gives a wrong result: {note}"
        if name == OURS:
            raise ValueError(note)
        # A peer is timed all the same: Inductor in torch 2.11 miscompiles this backward pass, and is the one to beat.
    return note


def _prepare(name: str, initial: nn.Module, labels: Tensor, x: Tensor, bodies: int | None) -> tuple[Work, float, str]:
    """Checks one contender against float32. Returns its captured step, its peak memory and a note."""
    plain, truth = (_plain(initial, x, labels, half) for half in (True, False))
    model = copy.deepcopy(initial)
    if name != OURS:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if "compiled" in name:
        torch.compiler.reset()
        for module in model.get_submodule("blocks").children() if "by block" in name else [model]:
            module.compile(dynamic=False, fullgraph=True)
    forward = partial(model, x, bodies)
    torch.cuda.empty_cache()
    with use_backend("fused" if name == OURS else "reference"), tuned_plain_attention(6 * SHAPE[3], [16, 32, 64]):
        note = _check(name, _gradients(model, forward, labels), plain, truth)
        step = training_step(model, forward, labels)
        memory = peak_mib(step)
        torch.cuda.empty_cache()
        return capture(step), memory, note


def _time(steps: dict[str, tuple[Work, float, str]]) -> Iterator[Row]:
    for name, microseconds in device_times({name: step for name, (step, _, _) in steps.items()}, rounds=7).items():
        yield Row("maformer", PROBLEM, name, microseconds / 1e3, "ms", steps[name][1], note=steps[name][2])


def measure(match: str = "", peers: bool = True) -> Iterator[Row]:
    """Here `match` picks the peers whose names start with it, each of which is timed in alternation with ours."""
    if not torch.cuda.is_available():
        yield Row("maformer", PROBLEM, "", None, note="needs a GPU")
        return
    torch.manual_seed(0)
    initial = models.MAFormer(CLASSES).cuda()
    x, labels = torch.randn(SHAPE, device="cuda"), torch.randint(CLASSES, SHAPE[:1], device="cuda")
    names = [*(peer for peer in PEERS if peers and peer.startswith(match)), OURS]
    yield from _time({name: _prepare(name, initial, labels, x, None) for name in names})
    yield from _time({SKIPPING: _prepare(OURS, initial, labels, *_with_absent_bodies(x))})
