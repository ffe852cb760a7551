"""Walks from the shipped settings, one field at a time, for as long as a step is both faster and right."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from statistics import median, quantiles

import torch

from fastfusion import backend
from fastfusion.errors import InputError
from fastfusion.files import write_json
from fastfusion.kernels.runtime.launch import Gpu, gpu
from fastfusion.kernels.runtime.tuned import Offer, trying
from fastfusion.kernels.runtime.tuned_table import FORMAT_VERSION, Changes, platform, read_table
from fastfusion.tuning.clock import Clock, graph_clock
from fastfusion.verify.calls import as_tuple, cause, draw_arguments, fused
from fastfusion.verify.observed import Call, calls_of

LEAST_GAIN = 1.01
CHECKED_SAMPLES = 2  # the batch size is no part of a compiled kernel, and float64 takes far more memory


@dataclass
class Outcome:
    call: str
    changes: Changes = field(default_factory=dict)
    speedup: float = 1.0
    """Over the shipped settings, forward plus backward, in a timing of its own after the search."""
    refused: list[str] = field(default_factory=list)
    """Each setting that was wrong or could not run, and why."""


@contextmanager
def _fresh_buffers_hold_nan() -> Iterator[None]:
    """Otherwise an unwritten element could find the last candidate's right answer in recycled memory."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


class _Search:
    """For one call. It adds to `settled`, the changes for each site that has been searched."""

    def __init__(self, call: Call, settled: Changes, clock: Clock) -> None:
        self.call, self.settled, self.clock = call, settled, clock
        self.outcome = Outcome(call.name)

    @cached_property
    def step(self) -> Callable[[Changes], None]:
        """Forward and backward on the whole batch, under some changes."""
        case = self.call.case()
        operator, drawn = fused(case), draw_arguments(case, self.call.dtype, self.call.device)
        with torch.no_grad(), trying({}):
            incoming = [torch.randn_like(output) for output in as_tuple(operator(**drawn))]

        def step(changes: Changes) -> None:
            # Fresh leaves: autograd ties a leaf to the stream of its first use, which a capture cannot wait for.
            leaves = {name: x.detach().requires_grad_() for name, x in drawn.items() if getattr(x, "requires_grad", 0)}
            with trying(changes):
                torch.autograd.grad(operator(**drawn | leaves), list(leaves.values()), incoming, allow_unused=True)

        return step

    def times(self, old: Changes, new: Changes) -> tuple[list[float], list[float]]:
        samples = self.clock({"old": partial(self.step, old), "new": partial(self.step, new)})
        return samples["old"], samples["new"]

    def is_faster(self, old: Changes, new: Changes) -> bool:
        """By more than noise: the middle halves of the two sets of times lie apart."""
        before, after = (quantiles(samples, n=4) for samples in self.times(old, new))
        return after[2] < before[0] and before[1] >= LEAST_GAIN * after[1]

    def accepts(self, what: str, new: Changes, old: Changes | None = None) -> bool:
        """Whether `new` beats `old`, if there is one, twice running, and then passes the accuracy rule."""
        from triton import TritonError

        try:
            if old is not None and not (self.is_faster(old, new) and self.is_faster(old, new)):
                return False
            with trying(new), _fresh_buffers_hold_nan():
                fault = self.call.mismatch(CHECKED_SAMPLES)
        except torch.AcceleratorError:  # nothing more can run in this process
            raise
        except (TritonError, RuntimeError) as error:  # it does not compile, or needs more memory than there is
            fault = cause(error)
        if fault:
            self.outcome.refused.append(f"{what}: {fault}")
        return not fault

    def walk(self, site: str, offer: Offer) -> None:
        self.settled[site] = {}
        for name, values in offer.choices.items():
            shipped = offer.shipped[name]
            for direction in ([v for v in values if v > shipped], [v for v in reversed(values) if v < shipped]):
                for value in direction:
                    fields = self.settled[site] | {name: value}
                    if not self.accepts(f"{site}, {fields}", self.settled | {site: fields}, self.settled):
                        break
                    self.settled[site] = self.outcome.changes[site] = fields
                if name in self.settled[site]:
                    break

    def run(self) -> Outcome | None:
        """Nothing if earlier calls have settled all of this one's sites, in a way that is right for it too."""
        with trying({}) as trial:
            try:
                self.call.mismatch(CHECKED_SAMPLES)
            except RuntimeError as error:  # past the kernels' limits, where the step itself took plain PyTorch
                self.outcome.refused.append(f"the call: {error}")
                return self.outcome
        shared = {site: self.settled[site] for site in trial.offers if self.settled.get(site)}
        if shared and not self.accepts("the settings of an earlier call", shared):
            self.settled |= {site: {} for site in shared}
        offers = {site: offer for site, offer in trial.offers.items() if site not in self.settled}
        for site, offer in offers.items():
            self.walk(site, offer)
        if self.outcome.changes:
            before, after = map(median, self.times({}, self.settled))
            self.outcome.speedup = before / after
        return self.outcome if offers or self.outcome.refused else None


def require_kernels(device: torch.device) -> None:
    if reason := backend._obstacle(torch.empty(0, device=device)):
        raise InputError(f"there is nothing to tune: {reason}")


def _is_tunable(call: Call, clock: Clock) -> bool:
    has_choices = any(word in call.operator.name for word in ("attention", "apply_map", "csa", "mag"))
    return has_choices and (call.device.type == "cuda" or clock is not graph_clock)


def _save(path: Path, device: Gpu, found: Changes) -> None:
    """Replaces this platform's entries for the sites in `found`, and keeps all others."""
    table, here = read_table(path) if path.exists() else {}, platform(device)
    table[here] = {site: fields for site, fields in (table.get(here, {}) | found).items() if fields}
    write_json(path, {"format_version": FORMAT_VERSION, "platforms": table})


def tune(
    step: Callable[[], object],
    path: str | os.PathLike[str],
    *,
    report: Callable[[Outcome], object] = lambda outcome: None,
    clock: Clock = graph_clock,
) -> list[Outcome]:
    """Search for faster settings for the operator calls that `step` makes, and add them to the table at `path`.

    `step` is run once, and must not be compiled or captured; a forward pass is enough. The table is saved, and
    `report` called, after each distinct call. The table takes effect through `use_table` or FASTFUSION_TUNING.
    """
    with trying({}):  # the table in use may be the one to be written, or stale
        calls = [call for call in calls_of(step) if _is_tunable(call, clock)]
    if not calls:
        raise InputError("there is nothing to tune: the step calls no fastfusion operator on a GPU")
    for place in {call.device for call in calls}:
        require_kernels(place)
    settled: dict[Gpu, Changes] = {}
    outcomes = []
    for call in calls:
        device = gpu(torch.empty(0, device=call.device))
        if device not in settled:
            _save(Path(path), device, settled.setdefault(device, {}))  # a bad path fails before the search
        search = _Search(call, settled[device], clock)
        with torch.cuda.device(call.device) if call.device.type == "cuda" else nullcontext(), torch.enable_grad():
            outcome = search.run()
        if outcome is not None:
            _save(Path(path), device, settled[device])
            outcomes.append(outcome)
            report(outcome)
    return outcomes
