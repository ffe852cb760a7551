"""MAFormer's training step (forward, loss, backward and Nesterov SGD), in bfloat16 unless a peer says otherwise."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from bench.harness.problem import failed, relative_error
from bench.harness.results import OURS, Row
from bench.harness.timing import Work, capture, device_times, peak_mib
from bench.peers.rope import tuned_plain_attention
from fastfusion import models, use_backend

NEEDS_GPU = True
SHAPE, CLASSES = (32, 3, 120, 25, 2), 60
PROBLEM = "×".join(map(str, SHAPE))
VARIANTS = {PROBLEM: True, f"{PROBLEM}, without MAG": False}
SKIPPING = f"{OURS}, NTU-60's mix of bodies"
# Compiling the whole model takes minutes; by block, equal blocks share one compile.
PEERS = ("eager", "eager float32", "eager + graph", "compiled by block + graph", "compiled whole + graph")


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


def random_batch() -> tuple[Tensor, Tensor]:
    return torch.randn(SHAPE, device="cuda"), torch.randint(CLASSES, SHAPE[:1], device="cuda")


def training_step(model: nn.Module, forward: Callable[[], Tensor], labels: Tensor, half: bool = True) -> Work:
    optimiser = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, weight_decay=5e-4, nesterov=True, fused=True)

    def step() -> None:
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=half):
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
    """Checks one contender against float32. Returns its step, its peak memory and a note."""
    plain, truth = (_plain(initial, x, labels, half) for half in (True, False))
    model = copy.deepcopy(initial)
    if name != OURS:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if "compiled" in name:
        torch.compiler.reset()
        for module in model.get_submodule("blocks").children() if "by block" in name else [model]:
            module.compile(dynamic=False, fullgraph=True)
    forward, half = partial(model, x, bodies), "float32" not in name
    torch.cuda.empty_cache()
    with use_backend("fused" if name == OURS else "reference"):
        note = _check(name, _gradients(model, forward, labels, half), plain, truth)
        step = training_step(model, forward, labels, half)
        memory = peak_mib(step)
        torch.cuda.empty_cache()
        return capture(step) if name == OURS or "graph" in name else use_backend("reference")(step), memory, note


def _measure(label: str, peers: list[str]) -> Iterator[Row]:
    """One peer at a time takes turns with ours, because all their graphs would not fit in memory together."""
    torch.manual_seed(0)
    initial, (x, labels) = models.MAFormer(CLASSES, mag=VARIANTS[label]).cuda(), random_batch()

    def row(name: str, step: Work, memory: float, note: str, beside: Work | None = None) -> Row:
        times = device_times({name: step} if beside is None else {name: step, OURS: beside}, rounds=7)
        note += "" if beside is None else f"; ours took {times[OURS] / 1e3:.1f} ms in turn with it"
        return Row("maformer", label, name, times[name] / 1e3, "ms", memory, note=note)

    ours = _prepare(OURS, initial, labels, x, None)
    yield row(OURS, *ours)
    yield row(SKIPPING, *_prepare(OURS, initial, labels, *_with_absent_bodies(x)))
    for peer in peers:
        try:
            with tuned_plain_attention(6 * SHAPE[3], [16, 32, 64]):  # a graph reads its tables until the last replay
                result = row(peer, *_prepare(peer, initial, labels, x, None), beside=ours[0])
        except Exception as failure:
            result = failed("maformer", label, peer, failure)
        yield result


def measure(match: str = "", peers: bool = True) -> Iterator[Row]:
    """Here `match` is looked for in "problem, peer", so it can pick either."""
    for label in VARIANTS:
        if matching := [peer for peer in PEERS if match in f"{label}, {peer}"]:
            yield from _measure(label, matching if peers else [])
