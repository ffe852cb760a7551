"""What our modules need in order to live with tools that hook, wrap, replace or trace modules."""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.nn.modules.module import _has_any_global_hook

WHOLE_IN_FX = {"__module__": "torch.nn"}
"""All that a tracer asks of an instance. Its class keeps its true name."""


def is_plain(module: Any, kind: Any) -> bool:
    """Whether calling `module` would run the `forward` of exactly this class, and nothing else.

    Only then may a kernel take its weights and pass it over. Pruning and the older weight norms work through hooks,
    parametrizations change the class, and adapters and quantisers replace the module.
    """
    return type(module) is kind and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _has_any_global_hook()
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
        or (not torch.compiler.is_compiling() and is_fx_symbolic_tracing())
    )


def weight_and_bias(module: nn.Module) -> tuple[Any, Any]:
    """As the attributes, in a fifth of the time. Pruning, parametrizations and FSDP move them out of the parameters."""
    held = module._parameters
    return (held["weight"], held["bias"]) if "weight" in held and "bias" in held else (module.weight, module.bias)


def keep_whole_in_fx(module: nn.Module) -> None:
    """Makes torch.fx call `module` as it calls PyTorch's own, so that a traced model still obeys `train` and `eval`."""
    vars(module).update(WHOLE_IN_FX)


def where_present(x: Tensor, mask: Tensor | None) -> Tensor:
    """x with zeros for absent tokens. Callers give it to `torch.fx.wrap`, since a traced mask may turn out None."""
    return x if mask is None else torch.where(mask[..., None], x, 0.0)


def for_torchscript(forward: Any) -> Callable[..., Any]:
    """A base class's `forward` as the method `scripted_forward`, since TorchScript cannot follow `super`."""
    method = FunctionType(
        forward.__code__, forward.__globals__, "scripted_forward", forward.__defaults__, forward.__closure__
    )
    method.__annotations__ = forward.__annotations__
    return method


@cache
def extended(mixin: type, base: type) -> type:
    """A subclass of `base`, under its name, in which `mixin` comes first. Its instances can be pickled."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank, (mixin, base), self.__getstate__()

    members = {"__module__": mixin.__module__, "__reduce_ex__": reduce, "_base": base}
    return type(base.__name__, (mixin, base), members)


def blank(mixin: type, base: type) -> Any:
    """Pickles name this function."""
    return object.__new__(extended(mixin, base))
