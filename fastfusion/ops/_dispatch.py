"""The table of operators and their backends. Every call passes through it."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from fastfusion import backend

Observer = Callable[["Operator", str, tuple[Any, ...], dict[str, Any]], Any]
"""Gets an operator, the backend chosen and a call's arguments, and makes the call."""

OPERATORS: dict[str, "Operator"] = {}
_observer: Observer | None = None
_PLAIN = (Tensor, torch.nn.Parameter, type(None), float, bool, int, str)

# Checks of sizes leave nothing in a trace. PyTorch silences its own in the same way.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"fastfusion\.(ops|nn)\.")


def stand_in(values: Iterable[Any]) -> Tensor | Proxy | None:
    """The first of `values`, however nested, that acts as a tensor but is no plain one."""
    for value in values:
        if type(value) not in _PLAIN:
            if isinstance(value, (Tensor, Proxy)):
                return value
            if isinstance(value, (tuple, list)) and (found := stand_in(value)) is not None:
                return found
    return None


@dataclass(frozen=True, eq=False)
class Operator:
    """One function in several forms. All take the same arguments, of which the first decides the device and dtype.

    `check` raises on bad arguments, and returns the kernels' limit if the call is past it.
    """

    name: str
    check: Callable[..., str | None]
    reference: Callable[..., Any]
    fused: Callable[..., Any]
    cpu: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        OPERATORS[self.name] = self

    @property
    def backends(self) -> tuple[str, ...]:
        """The forms that must agree with the reference."""
        return ("fused",) if self.cpu is None else ("fused", "cpu")

    def choose(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> str:
        unusual = stand_in((*arguments, *options.values()))
        if unusual is not None and isinstance(unusual, Proxy):
            return "as_node"
        limit = self.check(*arguments, **options)
        return backend.choose(self.name, arguments[0], limit, self.cpu is not None, unusual is None)

    def as_node(self, *arguments: Any, **options: Any) -> Proxy:
        """The reference as one node of a torch.fx graph, whose tracer knows no sizes to go through it with."""
        proxy: Any = stand_in((*arguments, *options.values()))
        result = proxy.tracer.create_proxy("call_function", self.reference, arguments, options)
        result.node.meta["is_wrapped"] = True  # it stays one node when the graph is traced again, as unpickling does
        return result

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        chosen = self.choose(arguments, options)
        if _observer is not None:
            return _observer(self, chosen, arguments, options)
        return getattr(self, chosen)(*arguments, **options)


@dataclass(frozen=True, eq=False)
class Fusion(Operator):
    """Operators that share kernels. Its `reference` calls them in turn, and they check and choose for themselves."""

    eager_only: bool = True
    """It hands out aliases of a tensor to receive their gradients apart, and a compiled operator may not."""

    def choose(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> str:
        if isinstance(arguments[0], Proxy):
            return "as_node"
        possible = may_fuse(arguments[0], self.eager_only) and stand_in((*arguments, *options.values())) is None
        return "fused" if possible and self.check(*arguments, **options) is None else "reference"


@dataclass(frozen=True, eq=False, kw_only=True)
class Replacement(Operator):
    """A function of PyTorch's. "auto" leaves to the `original` every call that is not ours to win, even a wrong one."""

    original: Callable[..., Any]
    wins: Callable[..., bool]

    def choose(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> str:
        if backend.current_backend() != "auto":
            return Operator.choose(self, arguments, options)
        try:
            ours = backend.accelerates(arguments[0]) and self.wins(*arguments, **options)
            if ours and stand_in(arguments) is None and self.check(*arguments, **options) is None:
                return "fused" if backend.takes_kernels(arguments[0]) else "cpu"
        except (TypeError, ValueError):
            pass
        return "original"


def may_fuse(x: Tensor, eager_only: bool = True) -> bool:
    """Whether operators on x may be fused. `eager_only` needs autograd itself to run their backward pass."""
    if eager_only and (torch.compiler.is_compiling() or not torch.is_grad_enabled()):
        return False
    return "fusions" not in backend.disabled and type(x) in _PLAIN and backend.takes_kernels(x)


@contextmanager
def observing(observer: Observer | None) -> Iterator[None]:
    """Inside, `observer` makes every operator call of the process."""
    global _observer
    previous, _observer = _observer, observer
    try:
        yield
    finally:
        _observer = previous


@contextmanager
def forced(name: str) -> Iterator[list[tuple[str, str]]]:
    """Inside, calls take one of `Operator.backends`, or "reference". Yields each call's operator and what it took.

    "cpu" needs CPU tensors, and leaves an operator without that form on its reference.
    """
    ran = []

    def note(operator: Operator, chosen: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        chosen = Operator.choose(operator, arguments, options) if chosen == "original" else chosen
        ran.append((operator.name, chosen))
        return getattr(operator, chosen)(*arguments, **options)

    with backend.use_backend("auto" if name == "cpu" else name), observing(note):
        yield ran
