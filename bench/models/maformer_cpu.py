"""MAFormer's training step on a CPU, against plain PyTorch in the same precision."""

from collections.abc import Container, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fastfusion import use_backend
from fastfusion.bench.harness import compiling
from fastfusion.bench.harness.mode import Mode, by
from fastfusion.bench.harness.results import OURS, Row, WrongResultError, failed, not_run
from fastfusion.bench.harness.timing import Work, cpu_times, peak_mib
from fastfusion.bench.harness.training import Training, judge
from fastfusion.bench.models.maformer import Size
from fastfusion.bench.peers.maformer import CPU_FORMS, LITERAL
from fastfusion.bench.peers.rope import tuned_plain_attention
from fastfusion.runtime.hardware import choose_dtype

SIZES = (
    Size((16, 3, 36, 25, 1), (32, 64, 96), mag=False),
    Size((16, 3, 24, 25, 1), (32, 64), mag=False),  # the blocks of the recipe `maformer`
)


def _training(size: Size, name: str, dtype: torch.dtype) -> Training:
    model, x, labels = size.draw()
    forward: Any = partial(model, x)
    if name != OURS:
        forward = use_backend("reference")(partial(CPU_FORMS[name](model), x))
    return Training(model, forward, labels, dtype)


def _our_step(size: Size, dtype: torch.dtype) -> Work:
    return _training(size, OURS, dtype).step()


def measure_size(size: Size, label: str, dtype: torch.dtype, peers: bool = True) -> Iterator[Row]:
    torch.compiler.reset()
    truth, plain = (_training(size, LITERAL, precision).outcome() for precision in (torch.float32, dtype))
    steps, rows, others = {}, {}, []
    with tuned_plain_attention(6 * size.shape[3], {width // 4 for width in size.widths}):
        for name in (OURS, *CPU_FORMS) if peers else (OURS,):
            if why := compiling.obstacle(name):
                others.append(not_run("maformer", label, name, why))
                continue
            try:
                training = _training(size, name, dtype)
                right, note = judge(training.outcome(), plain, truth)
                if not right:
                    raise WrongResultError(f"wrong result: {note}")
                (step := training.step())()  # allocates the momentum
                rows[name], steps[name] = Row("maformer", label, name, None, "ms", peak_mib(step), note=note), step
            except Exception as failure:
                if name == OURS:
                    raise
                others.append(failed("maformer", label, name, failure))
        times = cpu_times(steps, partial(_our_step, size, dtype))
    yield from (replace(rows[name], value=time / 1e3) for name, time in times.items())
    yield from others


def measure(
    dtype: torch.dtype | None = None,
    match: str = "",
    peers: bool = True,
    done: Container[str] = (),
    quick: bool = False,
) -> Iterator[Row]:
    dtype = dtype or choose_dtype("auto", torch.device("cpu"))
    for size in SIZES[:1] if quick else SIZES:
        label = Mode(dtype).label(f"{by(*size.shape)}, widths {'-'.join(map(str, size.widths))}, without MAG")
        if match in label and label not in done:
            yield from measure_size(size, label, dtype, peers)
