"""Fusing across modules, where nobody can tell.

A module with a `twice` method gives its output to two consumers as two aliases, so that its backward kernels add their
gradients in passing. No tensor then holds the whole gradient, so a module with a hook is called the ordinary way.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fastfusion.nn._tools import is_plain


def unobserved(module: nn.Module) -> bool:
    """Whether calling `module` would run its class's `forward` and nothing else, outside the compiler."""
    return not torch.compiler.is_compiling() and is_plain(module, type(module))


def twice(module: nn.Module, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """The output of `module`, once for each of two consumers."""
    # Not an inherited method: a subclass may have its own forward.
    if unobserved(module) and (method := vars(type(module)).get("twice")):
        return method(module, *arguments, **options)
    y = module(*arguments, **options)
    return y, y
