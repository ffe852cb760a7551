"""EMA attention (Ouyang et al., 2023), which people paste into their models under many names and with small changes.

Its layers make a module a candidate. Whether it computes CSA, only the check can tell.
"""

from functools import partial
from inspect import signature
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from fastfusion import backend, ops
from fastfusion.conversion.check import noise
from fastfusion.conversion.replacement import PLAN, Converted, Replacement, UnfitError
from fastfusion.nn._tools import extended, is_plain
from fastfusion.nn.csa import kernel_weights

_HELPERS = (nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool1d, nn.Softmax, nn.Sigmoid, nn.Identity, nn.Flatten)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class EMA(Converted):
    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return self.scripted_forward(x)
        else:  # noqa: RET505  (TorchScript skips only a branch)
            y = self._on_kernels(x)
            return super().forward(x) if y is None else y

    def _on_kernels(self: Any, x: Tensor) -> Tensor | None:
        (names, helpers, settings, channels, residual), layers = self.fastfusion_plan, self._modules
        if not backend.accelerates(x) or x.ndim != 4 or x.shape[1] != channels or x.numel() == 0:
            return None
        if not all(is_plain(layers.get(name), kind) for name, kind in helpers):
            return None
        for name, checked in settings:  # such as a weight that a schedule raises from zero
            if type(now := getattr(self, name, None)) is not type(checked) or now != checked:
                return None
        conv1x1, conv3x3, gn = [layers.get(name) for name in names]
        if (weights := kernel_weights(conv1x1, conv3x3, gn)) is None:
            return None
        y = ops.csa(x, *weights, eps=gn.eps)
        return y + x if residual else y


def _probes(channels: int) -> list[tuple[Any, ...]]:
    return [(noise(2, channels, 7, 5),), ((8 * noise(1, channels, 2, 9) + 3).detach().requires_grad_(),)]


def _named(module: nn.Module, kind: type, kernel: tuple[int, int] | None = None) -> list[str]:
    children = module.named_children()
    return [name for name, x in children if isinstance(x, kind) and getattr(x, "kernel_size", None) == kernel]


def replacements(module: Any) -> list[Replacement]:
    found = [_named(module, nn.Conv2d, (1, 1)), _named(module, nn.Conv2d, (3, 3)), _named(module, nn.GroupNorm)]
    if any(len(names) != 1 for names in found) or isinstance(module, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
        return []
    names = tuple(name for (name,) in found)
    conv1x1, conv3x3, gn = (module.get_submodule(name) for name in names)
    c = conv1x1.in_channels
    if {conv1x1.out_channels, conv3x3.in_channels, conv3x3.out_channels, gn.num_channels} != {c}:
        return []
    helpers = {name: type(child) for name, child in module.named_children() if name not in names}
    own = [name for name, x in (*module._parameters.items(), *module._buffers.items()) if x is not None]
    attributes = {name: x for name, x in vars(module).items() if name not in _OF_EVERY_MODULE}
    own += [name for name, x in attributes.items() if isinstance(x, (Tensor, list, dict, set))]  # they change unseen
    settings = tuple((name, x) for name, x in attributes.items() if x is None or isinstance(x, (Number, str)))
    if extra := own + [name for name, kind in helpers.items() if kind not in _HELPERS]:
        raise UnfitError(f"has {extra[0]}, which EMA attention does not")
    if len(signature(module.forward).parameters) != 1:
        raise UnfitError("takes more than the feature map")
    if not all(
        is_plain(layer, kind) for layer, kind in ((conv1x1, nn.Conv2d), (conv3x3, nn.Conv2d), (gn, nn.GroupNorm))
    ):
        raise UnfitError("has a layer that is hooked, pruned, parametrized or of a subclass, which a kernel would skip")
    if kernel_weights(conv1x1, conv3x3, gn) is None:
        raise UnfitError("has a layer with other settings than EMA attention's")
    # The number of groups is among its attributes, under whatever name.
    numbers = {name: n for name, n in settings if type(n) is int and 0 < n * c <= 2**14}
    counts = dict.fromkeys(numbers[name] for name in sorted(numbers, key=lambda name: name not in ("groups", "factor")))
    return [
        Replacement(
            extended(EMA, module.__class__),
            "ops.csa",
            partial(_probes, groups * c),
            {PLAN: (names, tuple(helpers.items()), settings, groups * c, residual)},
        )
        for groups in counts or (8, 16, 32, 4)
        for residual in (False, True)
    ]
