"""Finds the operator calls that a piece of code makes, and turns each into a case that the rule can judge."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten

from fastfusion.ops._dispatch import Fusion, Operator, observing
from fastfusion.verify.accuracy import check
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
        self.shape, self.dtype, self.device = arguments[0].shape, arguments[0].dtype, arguments[0].device
        positional = dict(zip(inspect.signature(operator.reference).parameters, arguments, strict=False))
        leaves, self._structure = tree_flatten_with_path((positional, options))
        named = {".".join(re.findall(r"\w+", keystr(path[1:]))): value for path, value in leaves}
        self.arguments = {name: _kept(name, value) for name, value in named.items()}
        self.layouts = {name: _Layout.of(x) for name, x in named.items() if isinstance(x, Tensor)}
        self.incoming: dict[int, _Layout] = {}
        """The gradients that a backward pass has brought, by output."""

    @property
    def name(self) -> str:
        return f"{self.operator.name} {'×'.join(map(str, self.shape))} in {str(self.dtype).removeprefix('torch.')}"

    @property
    def sample_size(self) -> int:
        """Elements of the first argument for each sample."""
        return self._cut(*next(iter(self.arguments.items())), 1).numel()

    def _cut(self, name: str, x: Tensor, samples: int | None) -> Tensor:
        if name not in _BATCHED or self.operator.name in _NEVER_CUT:
            return x
        return x[:, :samples] if (self.operator.name, name) == ("stacked_axis_attention", "qkv") else x[:samples]

    def signature(self, samples: int) -> str:
        """All that `case` depends on, but the values."""
        sizes = {name: self._cut(name, self.arguments[name], samples).shape for name in self.layouts}
        return repr((self.operator.name, self.arguments | sizes, self.layouts, sorted(self.incoming.items())))

    def case(self, samples: int | None = None, seed: int = 0, *, as_observed: bool = False) -> Case:
        """The call on its first samples, with noise for values: zeros or fresh weights would hide a wrong kernel.

        It has every gradient, or `as_observed` only those that it had. Then some tokens or samples are also absent
        wherever it can leave any out, as they will be in a later batch.
        """

        def draw(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            value = self._cut(name, value, samples)
            if as_observed and name == "mask":
                return torch.rand(value.shape) < 0.8
            if as_observed and name == "norm.sample_weight":
                return (0.5 + torch.rand(value.shape)) * (torch.arange(len(value)) % 3 < 2)
            if value.is_meta:
                noisy = torch.randn_like(value, dtype=torch.float32, device="cpu")
            elif value.is_floating_point():  # β and variances stay positive
                noisy = value.float() * (0.5 + torch.rand(value.shape)) + torch.rand(value.shape) / 64
            else:
                return value
            return torch.nn.Parameter(noisy) if value.dtype == torch.float32 else noisy

        @cache  # the rule asks at least four times, and this is most of what a check costs beside a GPU
        def drawn() -> dict[str, Any]:
            # `draw_arguments` restores the generator. Seed 1 is the incoming gradient's, which x must not equal.
            torch.default_generator.manual_seed(2 * seed)
            return {name: draw(name, value) for name, value in self.arguments.items()}

        return Case(self.operator.name, "", drawn, buffers=_BUFFERS, fusion=partial(self._repeat, as_observed))

    def mismatch(self, samples: int, seed: int = 0, *, as_observed: bool = False) -> str | None:
        """The first output or gradient of `case` that the kernels get wrong, if there is one."""
        errors = check(self.case(samples, seed, as_observed=as_observed), self.dtype, self.device).errors
        return next((str(error) for error in errors if not error.passed), None)

    def _repeat(self, as_observed: bool, /, **values: Any) -> tuple[Tensor, ...]:
        """The call on other values, with its own strides in both directions, since kernels are compiled for them."""
        for name, layout in self.layouts.items():
            if name not in _BUFFERS:
                frozen = as_observed and not (layout.learns and self.incoming)
                values[name] = layout.apply(values[name].detach() if frozen else values[name])
        positional, options = tree_unflatten([values[name] for name in self.arguments], self._structure)
        outputs = as_tuple(self.operator(*positional.values(), **options))
        return tuple(self._with_gradient(index, y) for index, y in enumerate(outputs)) if as_observed else outputs

    def _with_gradient(self, index: int, y: Tensor) -> Tensor:
        if (layout := self.incoming.get(index)) is None or not y.requires_grad:
            return y.detach()
        # Aliases get different gradients. Expanding one would undo the zeros that the rule puts in it.
        y, factor = y.view_as(y), (-0.5) ** index
        y.register_hook(lambda noise: noise * factor if 0 in layout.strides else layout.apply(noise * factor))
        return y


@dataclass(frozen=True)
class _Layout:
    strides: tuple[int, ...]
    dtype: torch.dtype  # for the signature
    learns: bool

    @staticmethod
    def of(x: Tensor) -> "_Layout":
        return _Layout(x.stride(), x.dtype, x.requires_grad)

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
        if isinstance(operator, Fusion) and backend == "reference":  # its parts come here in turn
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
