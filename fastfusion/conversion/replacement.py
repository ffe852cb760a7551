"""What a module may be converted to, and the change itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from inspect import isfunction
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from fastfusion.nn._tools import WHOLE_IN_FX, for_torchscript

PLAN = "fastfusion_plan"
"""The attribute in which a converted module may keep what was found out about it."""


class UnfitError(Exception):
    """Why a module is left. The words continue a sentence that begins with its class."""


class Converted(nn.Module):
    """Comes before a module's own class. Whatever the kernels should not serve goes to `super().forward`."""

    scripted_forward: Callable[..., Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if (base := vars(cls).get("_base")) and isfunction(base.forward):
            cls.scripted_forward = for_torchscript(base.forward)


@dataclass(frozen=True)
class Replacement:
    kind: type
    runs: str
    probes: Callable[[], Sequence[tuple[Any, ...]]]
    """Draws the arguments of a few small calls."""
    attributes: dict[str, Any] = field(default_factory=dict)

    def apply(self, module: nn.Module) -> None:
        _set_class(module, self.kind)
        vars(module).update(self.attributes)


def undo(module: nn.Module, original: type) -> None:
    _set_class(module, original)
    for name in (PLAN, *WHOLE_IN_FX):
        vars(module).pop(name, None)


def _set_class(module: nn.Module, kind: type) -> None:
    if is_parametrized(module):  # PyTorch has put a class of its own on top, which copies of the module share
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind


def own_class(module: nn.Module, family: type) -> type:
    """The class of a module in `family`, if it computes what the family does."""
    kind = type_before_parametrizations(module)
    if kind.forward is not family.forward:  # type: ignore[attr-defined]
        raise UnfitError(f"overrides the forward of {family.__name__}")
    return kind
