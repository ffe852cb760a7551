"""Finds the operator calls that a piece of code makes, and turns each into a case that the rule can judge."""

import inspect
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten

from fastfusion.ops._dispatch import Fusion, Operator, observing
from fastfusion.verify.calls import as_tuple
from fastfusion.verify.case import Case

# Arguments, by name.
_ACTIVATIONS = ("x", "q", "k", "v", "qk", "qkv", "map", "residual")
_BATCHED = (*_ACTIVATIONS, "mask", "norm.sample_weight")
_BUFFERS = ("norm.running_mean", "norm.running_var", "norm.sample_weight", "encoding")
# The number of rows chooses their kernels, and a stack's first axis is not the batch.
_NEVER_CUT = ("linear_act", "add_layer_norm", "contrastive_loss")


class Call:
    """One call of an operator, without the memory of its activations."""

    def __init__(self, operator: Operator, backend: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.operator, self.backend = operator, backend
        self.dtype, self.device = arguments[0].dtype, arguments[0].device
        positional = dict(zip(inspect.signature(operator.reference).parameters, arguments, strict=False))
        leaves, self._structure = tree_flatten_with_path((positional, options))
        named = {".".join(re.findall(r"\w+", keystr(path[1:]))): value for path, value in leaves}
        self.arguments = {name: _kept(name, value) for name, value in named.items()}
        self.layouts = {name: _Layout.of(x) for name, x in named.items() if isinstance(x, Tensor)}
        self.incoming: dict[int, _Layout] = {}
        """The gradients that a backward pass has brought, by output."""

    @property
    def name(self) -> str:
        shape = "×".join(map(str, next(iter(self.layouts.values())).shape))
        return f"{self.operator.name} {shape} in {str(self.dtype).removeprefix('torch.')}"

    @property
    def signature(self) -> Hashable:
        """Calls that share it launch the same kernels."""
        return self.name, repr(self.arguments | self.layouts), repr(sorted(self.incoming.items()))

    def case(self, samples: int | None = None) -> Case:
        """The call on its first samples, with noise for values: zeros or fresh weights would hide a wrong kernel."""
        samples = None if self.operator.name in _NEVER_CUT else samples

        def draw(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if name in _BATCHED:
                stacked = self.operator.name == "stacked_axis_attention" and name == "qkv"
                value = value[:, :samples] if stacked else value[:samples]
            if value.is_meta:
                noisy = torch.randn_like(value, dtype=torch.float32, device="cpu")
            elif value.is_floating_point():  # β and variances stay positive
                noisy = value.float() * (0.5 + torch.rand(value.shape)) + torch.rand(value.shape) / 64
            else:
                return value.clone()
            return torch.nn.Parameter(noisy) if value.dtype == torch.float32 else noisy

        def drawn() -> dict[str, Any]:
            return {name: draw(name, value) for name, value in self.arguments.items()}

        return Case(self.operator.name, "", drawn, buffers=_BUFFERS, fusion=self._repeat)

    def _repeat(self, **values: Any) -> tuple[Tensor, ...]:
        """The call on other values, with its own strides in both directions, since kernels are compiled for them."""
        for name, layout in self.layouts.items():
            if name not in _BUFFERS:
                values[name] = layout.apply(
                    values[name] if layout.learns or not self.incoming else values[name].detach()
                )
        positional, options = tree_unflatten([values[name] for name in self.arguments], self._structure)
        outputs = as_tuple(self.operator(*positional.values(), **options))
        used = {index: y.view_as(y) for index, y in enumerate(outputs) if index in self.incoming or not self.incoming}
        for index, y in used.items():
            if self.incoming and y.requires_grad:
                y.register_hook(partial(self._gradient, index))
        return tuple(used.values())

    def _gradient(self, index: int, noise: Tensor) -> Tensor:
        return self.incoming[index].apply(noise * (-0.5) ** index)  # aliases get different gradients


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    learns: bool

    @staticmethod
    def of(x: Tensor) -> "_Layout":
        return _Layout(tuple(x.shape), x.stride(), x.dtype, x.requires_grad)

    def apply(self, x: Tensor) -> Tensor:
        """x, which may have fewer samples, with these strides. Along an expanded axis its first value is repeated."""
        if x.stride() == self.strides:
            return x
        distinct = x[tuple(slice(None if stride else 1) for stride in self.strides)]
        return x.new_empty_strided(distinct.shape, self.strides).copy_(distinct).expand(x.shape)


def _kept(name: str, value: Any) -> Any:
    """An activation's shape without its memory, or a copy of any other tensor."""
    if not isinstance(value, Tensor):
        return value
    if name in _ACTIVATIONS:
        return torch.empty_like(value.detach(), device="meta")
    return value.detach().to("cpu", copy=True)


def calls_of(step: Callable[[], object], calls: list[Call] | None = None) -> list[Call]:
    """Runs `step` once. A fusion counts as one call. Each is added to `calls` before it runs."""
    calls = [] if calls is None else calls

    def note_gradient(call: Call, index: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            call.incoming[index] = _Layout.of(gradient)

    def note(operator: Operator, backend: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if isinstance(operator, Fusion) and operator.check(*arguments, **options):  # only its parts can run fused
            return operator.reference(*arguments, **options)
        calls.append(call := Call(operator, backend, arguments, options))
        with observing(None):
            result = getattr(operator, backend)(*arguments, **options)
        for index, y in enumerate(as_tuple(result)):
            if y.requires_grad:
                y.register_hook(partial(note_gradient, call, index))
        return result

    with observing(note):
        step()
    return calls
