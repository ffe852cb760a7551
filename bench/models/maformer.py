"""MAFormer's training step (forward, loss, backward and Nesterov SGD), in bfloat16 unless a peer says otherwise."""

import copy
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastfusion import layouts, models, use_backend
from fastfusion.bench.harness import compiling, turns
from fastfusion.bench.harness.machine import DEVICE, HALF, release_memory
from fastfusion.bench.harness.mode import by
from fastfusion.bench.harness.results import OK, OURS, WRONG, Row, WrongResultError, failed, not_run
from fastfusion.bench.harness.timing import Work, capture, device_times, peak_mib
from fastfusion.bench.harness.training import Outcome, Training, judge
from fastfusion.bench.peers.maformer import FORMS, Form, blocks
from fastfusion.bench.peers.rope import tuned_plain_attention

CLASSES = 60
SKIPPING = f"{OURS}, NTU-60's mix of bodies"


@dataclass(frozen=True)
class Size:
    shape: tuple[int, ...] = (32, 3, 120, 25, 2)
    widths: tuple[int, ...] = (64, 64, 128, 128, 256, 256, 256, 256)
    mag: bool = True
    layout: layouts.Layout | str = "ntu25"
    groups: int = 16

    @property
    def label(self) -> str:
        return by(*self.shape) + ", without MAG" * (not self.mag)

    def draw(self) -> tuple[models.MAFormer, Tensor, Tensor]:
        """A model, a batch and its labels: the same in every process."""
        torch.manual_seed(0)
        model = models.MAFormer(CLASSES, self.layout, widths=self.widths, mag=self.mag, groups=self.groups).to(DEVICE)
        return model, torch.randn(self.shape, device=DEVICE), torch.randint(CLASSES, self.shape[:1], device=DEVICE)


FULL, WITHOUT_MAG = Size(), Size(mag=False)


class Contender(NamedTuple):
    step: Work
    row: Row  # all but its time


class Race:
    """Contenders that start from the same weights and batch, each checked against float32."""

    def __init__(self, size: Size, benchmark: str = "maformer", absent_bodies: bool = False) -> None:
        self.size, self.benchmark, self.bodies = size, benchmark, None
        self.initial, self.x, self.labels = size.draw()
        if absent_bodies:  # 11 of NTU-60's classes have a second person
            pairs = round(len(self.x) * 11 / 60)
            self.x[pairs:, ..., 1:] = 0
            self.bodies = models.round_up_bodies(len(self.x) + pairs, 2 * len(self.x))
        with turns.one_at_a_time():  # cuDNN times its algorithms here, and keeps the winners for every contender
            self.plain = self._reference(HALF)
            with torch.backends.cudnn.flags(enabled=True, benchmark=False):
                self.truth = self._reference(torch.float32)
            release_memory()

    def _reference(self, dtype: torch.dtype) -> Outcome:
        model = copy.deepcopy(self.initial)
        for block in blocks(model):  # float32 activations would take 25 GiB
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        with use_backend("reference"):
            return Training(model, partial(model, self.x), self.labels, dtype).outcome()

    def _enter(self, name: str, model: torch.nn.Module, backend: str, form: Form) -> Contender:
        forward = partial(model, self.x, self.bodies)
        training = Training(model, forward, self.labels, HALF if form.half else torch.float32)
        with use_backend(backend):
            right, note = judge(training.outcome(), self.plain, self.truth)
            if not right and backend == "fused":
                raise WrongResultError(f"{name} gives a wrong result: {note}")
            step = training.step()
            row = Row(self.benchmark, self.size.label, name, None, "ms", peak_mib(step), None, note)
            release_memory()
            step = capture(step) if form.graphed else step
            release_memory()
        return Contender(use_backend(backend)(step), replace(row, status=OK if right else WRONG))

    def ours(self, name: str = OURS) -> Contender:
        return self._enter(name, copy.deepcopy(self.initial), "fused", Form())

    @contextmanager
    def peer(self, name: str) -> Iterator[Contender]:
        """Its graph reads RoPE's tables, which last as long as the block. A wrong peer is marked, and timed too."""
        model = copy.deepcopy(self.initial).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        torch.compiler.reset()
        FORMS[name].apply(model)
        with (
            tuned_plain_attention(6 * self.size.shape[3], {width // 4 for width in self.size.widths}),
            torch._dynamo.config.patch(recompile_limit=64),  # a module compiled by itself has many shapes
        ):
            yield self._enter(name, model, "reference", FORMS[name])


def timed(*contenders: Contender, rounds: int = 7) -> list[Row]:
    times = device_times({row.contender: step for step, row in contenders}, rounds)
    return [replace(row, value=times[row.contender] / 1e3) for _, row in contenders]


def measure_ours(size: Size) -> Iterator[Row]:
    yield from timed(Race(size).ours())
    yield from timed(Race(size, absent_bodies=True).ours(SKIPPING))


def measure_peer(size: Size, name: str) -> Iterator[Row]:
    """One peer at a time takes turns with ours, because all their graphs would not fit in memory together."""
    if why := compiling.obstacle(name):
        yield not_run("maformer", size.label, name, why)
        return
    race, peer = Race(size), None
    try:
        with race.peer(name) as peer:  # first, while another job compiles our kernels
            yield from timed(race.ours(), peer)
    except Exception as failure:
        if peer is not None:
            raise
        traceback.print_exc()
        yield failed("maformer", size.label, name, failure)


def measure(match: str = "", peers: bool = True) -> Iterator[Row]:
    """Here `match` is looked for in "problem, peer", so it can pick either."""
    for size in (FULL, WITHOUT_MAG):
        if matching := [peer for peer in FORMS if match in f"{size.label}, {peer}"]:
            yield from measure_ours(size)
            for peer in matching if peers else ():
                yield from (replace(row, job=peer) for row in measure_peer(size, peer))
