"""Puts a model that the user already has on our kernels, and takes it off again.

A module is converted by changing its class to a subclass with another `forward`. It stays the same object, so its
parameters, hooks and flags, and all that refers to them, stay too.
"""

import re

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from fastfusion import nn as ours
from fastfusion.conversion import ema, multihead, timm_attention
from fastfusion.conversion.check import verified
from fastfusion.conversion.huggingface import register_with_transformers
from fastfusion.conversion.replacement import Converted, Replacement, UnfitError, undo
from fastfusion.conversion.report import Report

__all__ = ["Report", "convert", "register_with_transformers", "revert"]

_FAMILIES = (multihead.replacements, timm_attention.replacements, ema.replacements)


def convert(model: nn.Module) -> Report:
    """Run the attention modules of `model` on fastfusion's kernels, in place. Print the result to see which.

    It knows `torch.nn.MultiheadAttention`, and so PyTorch's transformers; timm's ViT and Swin; and EMA attention under
    any name. Each replacement must first give the original's outputs and gradients on small inputs, with random
    weights. Nothing else about the model changes, and neither does the state of any random generator.
    """
    _require_module(model)
    report, chosen, unknown = Report(), [], []
    for name, module in model.named_modules():
        try:
            if replacement := _replacement(module):
                chosen.append((module, replacement))
                report.changed[name] = f"{type(module).__name__} now runs {replacement.runs}"
        except UnfitError as reason:
            report.left[name] = f"{type(module).__name__} {reason}"
            continue
        if not replacement and re.search("attention|attn|^ema", type(module).__name__, re.IGNORECASE):
            unknown.append((name, module))
    found = {model.get_submodule(name) for name in (*report.changed, *report.left, *dict(unknown))}
    for name, module in unknown:
        if found.intersection(module.modules()) == {module}:  # or it is only a wrapper
            is_theirs = type(module).__module__.startswith("transformers")
            why = "needs fastfusion.register_with_transformers" if is_theirs else "is of no kind that can be converted"
            report.left[name] = f"{type(module).__name__} {why}"
    for module, replacement in chosen:  # only now, so that an interruption changes nothing
        replacement.apply(module)
    return report


def revert(model: nn.Module) -> Report:
    """Undo `convert`, in place. A `fastfusion.nn.MultiheadAttention` becomes PyTorch's, however it was made."""
    _require_module(model)
    report = Report()
    for name, module in model.named_modules():
        if (original := _original_class(module)) is not None:
            undo(module, original)
            report.changed[name] = f"{type(module).__name__} runs its own code again"
    return report


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model is TorchScript, whose code cannot be changed")


def _original_class(module: nn.Module) -> type | None:
    kind = type_before_parametrizations(module)
    if kind is ours.MultiheadAttention:
        return nn.MultiheadAttention
    return vars(kind).get("_base") if isinstance(module, (Converted, ours.MultiheadAttention)) else None


def _replacement(module: nn.Module) -> Replacement | None:
    """None for a module of no family that we know. Raises for one that must be left."""
    if isinstance(module, (Converted, ours.MultiheadAttention, ours.CSA, ours.BetaAttention, ours.AxisAttention)):
        raise UnfitError("already runs on fastfusion")
    for family in _FAMILIES:
        if candidates := family(module):
            if "forward" in vars(module):
                raise UnfitError("has been given a forward of its own")
            return verified(module, candidates)
    return None
