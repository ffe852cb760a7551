"""One row of the table that drives `fastfusion verify`, the contract tests and the offline compile check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

BFLOAT16, FLOAT32 = (torch.bfloat16,), (torch.float32,)  # for `Case.compiled_offline`


@dataclass(frozen=True)
class Case:
    """A call of `ops.<operator>` and of `reference.<operator>`.

    `draw` returns the keyword arguments, as float32 CPU tensors drawn from torch's (seeded) generator and plain values.
    Floating tensors are cast to the dtype under test and get gradients, except that a `torch.nn.Parameter` stays
    float32, as under autocast.
    """

    operator: str
    label: str
    draw: Callable[[], dict[str, Any]]
    batched: tuple[str, ...] = ()
    """Arguments whose first axis is the batch. A case that names them also goes through the rest of the contract."""
    buffers: tuple[str, ...] = ()
    """Floating arguments that stay float32 and get no gradient. Their values after the call count as outputs."""
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float16, torch.bfloat16)
    compiled_offline: tuple[torch.dtype, ...] = ()
    """The dtypes in which this case's launches are compiled for every supported GPU."""
    gpu_only: bool = False
    """Too large for the interpreter."""
    fusion: Callable[..., Any] | None = None
    """Called in place of an operator: a fusion inside the modules, which under "reference" is its parts in turn."""

    @property
    def name(self) -> str:
        return f"{self.operator}: {self.label}"


def apart(outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Outputs of one shape get the same gradient. Here the last gets another, so that a kernel cannot mistake them."""
    return *outputs[:-1], outputs[-1] * -0.5


def seeded(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For `Case.fusion`: an operator with dropout, which then drops the same weights in every call."""

    def call(**arguments: Any) -> Tensor:
        device = next(iter(arguments.values())).device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            (
                torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
            ).manual_seed(2)
            return operator(**arguments)

    return call
