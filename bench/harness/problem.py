"""One operator call, and how it is checked and timed for every contender."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bench.harness.mode import GRAPHED, Mode
from bench.harness.results import OURS, Row
from bench.harness.timing import Work, bytes_per_us, capture, device_times, peak_mib, wall_times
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
    """Ours is named `OURS`. Wrap a peer in `compiled` to have it compiled."""
    oracle: Function
    """Run on float32 copies of the inputs."""
    mode: Mode = GRAPHED
    floor_bytes: int | None = None
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    """Open while the problem is checked and timed."""


def compiled(function: Function) -> Function:
    """Compiled on first use, for exactly the shapes that it then sees."""
    return torch.compile(function, dynamic=False, fullgraph=True)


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


def failed(benchmark: str, problem: str, contender: str, failure: Exception) -> Row:
    note = str(failure).strip().partition("\n")[0][:100]
    return Row(benchmark, problem, contender, None, note=note or type(failure).__name__)


def measure_problem(benchmark: str, problem: Problem, peers: bool, timed: bool) -> list[Row]:
    """Check each contender against the oracle, then time those that passed."""
    with problem.context():
        return _measure(benchmark, problem, peers, timed)


def _measure(benchmark: str, problem: Problem, peers: bool, timed: bool) -> list[Row]:
    torch.manual_seed(0)
    torch.compiler.reset()
    inputs = problem.inputs()
    wide = [x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    with torch.no_grad():
        noise = [torch.randn_like(y) for y in as_tuple(problem.contenders[OURS](*inputs))]
    truth = _step(problem.oracle, wide, [gradient.float() for gradient in noise])

    works: dict[str, Work] = {}
    memory, failures = {}, []
    on_gpu = inputs[0].is_cuda
    graphed = on_gpu and not problem.mode.eager
    for name, function in problem.contenders.items():
        if name != OURS and not peers:
            continue
        try:
            # Each contender gets the gradient in the layout of its own output.
            incoming = [torch.empty_like(y).copy_(g) for y, g in zip(as_tuple(function(*inputs)), noise, strict=True)]
            work = partial(_step, function, inputs, incoming)
            if (error := relative_error(work(), truth)) > (TOLERANCE if name == OURS else PEER_TOLERANCE):
                raise ValueError(f"wrong result: relative error {error:.2g}")
            memory[name] = peak_mib(work) if on_gpu else None
            works[name] = capture(work) if graphed and timed else work
        except Exception as failure:
            if name == OURS:
                raise
            failures.append(failed(benchmark, problem.label, name, failure))
    if not timed:
        return failures
    times = device_times(works) if graphed else wall_times(works)
    floor = problem.floor_bytes / bytes_per_us() if graphed and problem.floor_bytes else None
    return [Row(benchmark, problem.label, name, times[name], "µs", memory[name], floor) for name in works] + failures
