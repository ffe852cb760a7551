"""One operator call, and how it is checked and timed for every contender."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fastfusion.bench.harness.compiling import compiled, obstacle
from fastfusion.bench.harness.machine import ON_GPU
from fastfusion.bench.harness.mode import GRAPHED, Mode
from fastfusion.bench.harness.results import OURS, Row, WrongResultError, failed, not_run
from fastfusion.bench.harness.timing import (
    LONGEST_TURN_US,
    Work,
    capture,
    cpu_times,
    device_times,
    floor_us,
    peak_mib,
    wall_times,
)
from fastfusion.verify.calls import as_tuple

Function = Callable[..., Tensor | tuple[Tensor, ...]]

# Tells a wrong function from bfloat16 rounding, which kinks and long sums amplify. `verify` holds the strict rule.
TOLERANCE = 0.1
PEER_TOLERANCE = 0.3  # plain bfloat16 loses more than a tenth of some small gradients, and is still a fair peer


@dataclass(frozen=True)
class Problem:
    """Every contender takes `inputs()` positionally; those that require a gradient get one."""

    label: str
    inputs: Callable[[], Sequence[Tensor]]
    contenders: dict[str, Function]
    """Ours is named `OURS`. A peer that is wrapped in `compiled` has a name that begins so."""
    oracle: Function
    """Run on float32 copies of the inputs."""
    mode: Mode = GRAPHED
    floor_bytes: int | None = None
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    """Open while the problem is checked and timed."""


def eager_and_compiled(ours: Function, plain: Function) -> dict[str, Function]:
    return {OURS: ours, "eager": plain, "compiled": compiled(plain)}


def _step(function: Function, inputs: Sequence[Tensor], incoming: Sequence[Tensor]) -> list[Tensor]:
    # Fresh leaves: autograd ties a leaf to the stream of its first use, which a graph capture cannot wait for.
    inputs = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    outputs, leaves = as_tuple(function(*inputs)), [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(outputs, leaves, incoming, materialize_grads=True) if leaves else ()
    return [y.detach() for y in (*outputs, *gradients)]


def relative_error(result: Sequence[Tensor], truth: Sequence[Tensor]) -> float:
    """The worst ‖result − truth‖ / ‖truth‖ among the tensors; NaN counts as infinite."""
    errors = [(a.float() - b).norm() / b.norm().clamp(min=1e-6) for a, b in zip(result, truth, strict=True)]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def require_close(result: Sequence[Tensor], truth: Sequence[Tensor], tolerance: float = TOLERANCE) -> None:
    if (error := relative_error(result, truth)) > tolerance:
        raise WrongResultError(f"wrong result: relative error {error:.2g}")


def _checker(problem: Problem) -> Callable[[str], Work]:
    """A function that checks a contender against the oracle, and returns its forward and backward pass."""
    torch.manual_seed(0)
    inputs = problem.inputs()
    wide = [x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    with torch.no_grad():
        noise = [torch.randn_like(y) for y in as_tuple(problem.contenders[OURS](*inputs))]
    truth = _step(problem.oracle, wide, [gradient.float() for gradient in noise])

    def checked(name: str) -> Work:
        function = problem.contenders[name]
        # Each contender gets the gradient in the layout of its own output.
        incoming = [torch.empty_like(y).copy_(g) for y, g in zip(as_tuple(function(*inputs)), noise, strict=True)]
        work = partial(_step, function, inputs, incoming)
        require_close(work(), truth, TOLERANCE if name == OURS else PEER_TOLERANCE)
        return work

    return checked


def our_work(problem: Problem) -> Work:
    with problem.context():
        return _checker(problem)(OURS)


def _unchecked_work(build: Callable[[], Problem]) -> Work:
    torch.manual_seed(0)
    problem = build()
    ours, inputs = problem.contenders[OURS], problem.inputs()
    return partial(_step, ours, inputs, [torch.randn_like(y) for y in as_tuple(ours(*inputs))])


def measure_problem(
    benchmark: str, problem: Problem, peers: bool = True, build: Callable[[], Problem] | None = None
) -> list[Row]:
    """Check each contender against the oracle, then time those that passed.

    `build` makes the same problem, and can be pickled. A CPU needs it to time ours in a process of its own.
    """
    torch.compiler.reset()
    works, memory, failures, graphed = {}, {}, [], ON_GPU and not problem.mode.eager
    with problem.context():
        checked = _checker(problem)
        for name in problem.contenders if peers else [OURS]:
            if why := obstacle(name):
                failures.append(not_run(benchmark, problem.label, name, why))
                continue
            try:
                work = checked(name)
                memory[name] = peak_mib(work)
                works[name] = capture(work) if graphed else work
            except Exception as failure:
                if name == OURS:
                    raise
                failures.append(failed(benchmark, problem.label, name, failure))
        if ON_GPU:
            times = device_times(works) if graphed else wall_times(works, turn_us=LONGEST_TURN_US)
        else:
            times = cpu_times(works, partial(_unchecked_work, build) if build else None)
    floor = floor_us(problem.floor_bytes) if problem.floor_bytes and not problem.mode.eager else None
    return [Row(benchmark, problem.label, name, times[name], "µs", memory[name], floor) for name in works] + failures
