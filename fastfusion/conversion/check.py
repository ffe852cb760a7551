"""Compares a replacement with the original, on a stand-in, so that the user's module is never run.

The stand-in has random weights, since fresh ones hide much: a zero bias, say, makes a softmax uniform.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fastfusion.conversion.replacement import Replacement, UnfitError
from fastfusion.ops._dispatch import forced

TOLERANCE = 2e-4
"""Of a tensor's norm. Rounding in float32 makes about a hundredth of it."""


def verified(module: nn.Module, candidates: Sequence[Replacement]) -> Replacement:
    """The first candidate that computes what `module` does. If none does, raises with the most telling reason."""
    differences, failures = [], []
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        forced("cpu") as ran,  # or inputs this small would be left to PyTorch
    ):
        torch.default_generator.manual_seed(0)
        for candidate in candidates:
            try:
                ran.clear()
                _compare(_stand_in(module), candidate)
                if not ran:  # the original was compared with itself
                    raise UnfitError(
                        f"would never reach {candidate.runs}, because of a changed layer or a tool in force"
                    )
            except UnfitError as reason:
                differences.append(reason)
            except Exception as error:  # the user's code may raise anything
                cause = " ".join(str(error).split())[:120]
                failures.append(UnfitError(f"could not be checked: {type(error).__name__}: {cause}"))
            else:
                return candidate
    raise (differences or failures)[0]


def _stand_in(module: nn.Module) -> nn.Module:
    """A copy on the CPU in float32, without hooks or dropout, that shares no tensor with `module`."""
    twin = object.__new__(type(module))
    vars(twin).update(tree_map_only(Tensor, _like, vars(module) | {"_parameters": {}, "_modules": {}}))
    vars(twin).update({name: fresh for name, fresh in vars(nn.Module()).items() if "hook" in name})
    vars(twin).pop("_compiled_call_impl", None)
    vars(twin).pop("forward", None)  # it would be bound to `module`
    for name, weight in module._parameters.items():
        twin._parameters[name] = None if weight is None else _random_parameter(weight)
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _stand_in(child)
    for kind, rate in ((nn.Dropout, "p"), (nn.MultiheadAttention, "dropout")):
        if isinstance(twin, kind):
            setattr(twin, rate, 0.0)
    return twin


def _like(x: Tensor) -> Tensor:
    dtype = torch.float32 if x.is_floating_point() else x.dtype
    return torch.zeros(x.shape, dtype=dtype) if x.is_meta else x.detach().to("cpu", dtype, copy=True)


def _random_parameter(weight: Tensor) -> nn.Parameter:
    bound = (3 * weight.shape[0] / weight.numel()) ** 0.5 if weight.ndim > 1 else 1.0
    return nn.Parameter(torch.empty(weight.shape, dtype=torch.float32).uniform_(-bound, bound))


def _compare(twin: nn.Module, candidate: Replacement) -> None:
    probes = candidate.probes()
    calls = [(probe, True) for probe in probes] + [(probes[0], False)]
    before = dict(vars(twin))
    expected = [_outcome(twin.train(training), probe) for probe, training in calls]
    for name, value in vars(twin).items():
        if name != "training" and value is not before.get(name):
            raise UnfitError(f"sets its attribute {name} as it runs")
    candidate.apply(twin)
    for (probe, training), truth in zip(calls, expected, strict=True):
        result = _outcome(twin.train(training), probe)
        for part, ours, theirs in zip(("outputs", "gradients"), result, truth, strict=True):
            if [x.shape for x in ours] != [x.shape for x in theirs]:
                raise UnfitError(f"gives other {part} than {candidate.runs}")
            # As one vector, since some gradients are zero but for rounding.
            error = _norm([a - b for a, b in zip(ours, theirs, strict=True)]) / max(_norm(theirs), 1e-30)
            if not error <= TOLERANCE:
                raise UnfitError(f"gives other {part} than {candidate.runs}, by {error:.2%}")


def _norm(tensors: Sequence[Tensor]) -> float:
    return torch.stack([x.norm() for x in tensors]).norm().item()


def _outcome(module: nn.Module, probe: tuple[Any, ...]) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs, and the gradients of the first argument and the weights."""
    outputs = [y for y in tree_leaves(module.forward(*probe)) if y is not None]
    incoming = [torch.arange(y.numel(), dtype=y.dtype).sin().view(y.shape) for y in outputs]
    gradients = torch.autograd.grad(outputs, [probe[0], *module.parameters()], incoming, materialize_grads=True)
    return [y.detach() for y in outputs], list(gradients)


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32, requires_grad=True)
