"""Finds the operator calls that a piece of code makes, and turns each into a case that `verify` can judge."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, keystr, tree_flatten_with_path, tree_unflatten

from fastfusion import ops
from fastfusion.ops.axis_attention import stacked_axis_attention
from fastfusion.ops.fusions.normalised_csa import normalised_csa
from fastfusion.ops.fusions.projected_attention import projected_attention
from fastfusion.verify import Case
from fastfusion.verify.calls import as_tuple

_TUNABLE: list[Callable[..., Any]] = [
    *(getattr(ops, name) for name in ops.__all__ if "attention" in name),
    *(ops.apply_map, ops.csa, ops.mag, normalised_csa, projected_attention, stacked_axis_attention),
]
# Their arguments, by name.
_BATCHED = ("x", "q", "k", "v", "qk", "qkv", "map", "residual", "mask", "norm.sample_weight")
_BUFFERS = ("norm.running_mean", "norm.running_var", "norm.sample_weight", "encoding")


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    arguments: dict[str, Any]  # flat, as `_kept` leaves them
    structure: TreeSpec
    dtype: torch.dtype
    device: torch.device

    @property
    def name(self) -> str:
        shape = "×".join(map(str, next(iter(self.arguments.values())).shape))
        return f"{self.function.__name__} {shape} in {str(self.dtype).removeprefix('torch.')}"

    def case(self, samples: int | None = None) -> Case:
        """The call on its first samples, with noise for values: zeros or fresh weights would hide a wrong kernel."""

        def draw(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if name in _BATCHED:
                stacked = self.function is stacked_axis_attention and name == "qkv"
                value = value[:, :samples] if stacked else value[:samples]
            if value.is_meta:
                return torch.randn_like(value, dtype=torch.float32, device="cpu")
            if not value.is_floating_point():
                return value
            noisy = value.float() * (0.5 + torch.rand(value.shape)) + torch.rand(value.shape) / 64  # β stays positive
            autocast = self.function is projected_attention and name == "weight"
            return torch.nn.Parameter(noisy) if value.dtype == torch.float32 and not autocast else noisy

        return Case(
            self.function.__name__,
            "",
            lambda: {name: draw(name, value) for name, value in self.arguments.items()},
            buffers=_BUFFERS,
            fusion=lambda **flat: self.function(**tree_unflatten(map(flat.get, self.arguments), self.structure)),
        )


def _kept(name: str, value: Any) -> Any:
    """An activation's shape and strides without its memory, or a copy of any other tensor."""
    if not isinstance(value, Tensor):
        return value
    if name in _BATCHED and name not in _BUFFERS and value.is_floating_point():
        return torch.empty_like(value.detach(), device="meta")
    return value.detach().to("cpu", copy=True)


def calls_of(step: Callable[[], object]) -> list[Call]:
    """Runs `step` once. The profiler's hook sees a call however the operator was imported."""
    watched = {function.__code__: function for function in _TUNABLE}
    entered: list[tuple[dict[str, Any], TreeSpec]] = []
    calls = []

    def watch(frame: FrameType, event: str, result: Any) -> None:
        if (code := frame.f_code) not in watched:
            return
        if event == "call":
            names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            leaves, structure = tree_flatten_with_path({name: frame.f_locals[name] for name in names})
            flat = {".".join(re.findall(r"\w+", keystr(path))): value for path, value in leaves}
            entered.append(({name: _kept(name, value) for name, value in flat.items()}, structure))
        elif event == "return":
            arguments = entered.pop()
            if not entered and result is not None:
                output = as_tuple(result)[0]  # its dtype is the one that the kernels saw, after autocast
                calls.append(Call(watched[code], *arguments, output.dtype, output.device))

    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        step()
    finally:
        sys.setprofile(previous)
    return calls
