"""The fusions across operators that the modules use. Their inputs are drawn as for the operators that they join."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fastfusion.ops.batch_norm_act import Norm
from fastfusion.ops.fusions.normalise_twice import normalise_twice
from fastfusion.ops.fusions.normalised_csa import normalised_csa
from fastfusion.ops.fusions.projected_attention import projected_attention
from fastfusion.ops.fusions.stacked_axis_attention import stacked_axis_attention
from fastfusion.verify.case import BFLOAT16, FLOAT32, Case, apart
from fastfusion.verify.cases import batch_norm_act, csa

_BUFFERS = ("running_mean", "running_var", "sample_weight", "batches", "encoding")


def _normalise_twice(x: Tensor, residual: Tensor | None, **norm: Any) -> tuple[Tensor, ...]:
    return apart(normalise_twice(x, residual, Norm(**norm)))


def _normalised_csa(x: Tensor, residual: Tensor | None, outputs: int = 2, **others: Any) -> tuple[Tensor, ...]:
    norm = Norm(**{name: others.pop(name) for name in Norm._fields if name in others})
    return apart(normalised_csa(x, list(others.values()), 1e-5, residual, norm))[:outputs]


def _projected_attention(outputs: int = 3, **arguments: Any) -> tuple[Tensor, ...]:
    return apart(projected_attention(**arguments))[:outputs]


def _row(fusion: Callable[..., Any], label: str, draw: Callable[[], dict[str, Any]], **options: Any) -> Case:
    return Case(fusion.__name__.removeprefix("_"), label, draw, buffers=_BUFFERS, fusion=fusion, **options)


def _twice(label: str, **options: Any) -> Case:
    (case,) = (case for case in batch_norm_act.CASES if case.label == label)
    return _row(_normalise_twice, label, case.draw, **options)


def _counting(case: Case) -> Case:
    """With a module's count of training batches, which the kernels keep."""
    return replace(case, label=f"{case.label}, counted", draw=lambda: case.draw() | {"batches": torch.tensor(7)})


def _csa(
    label: str,
    shape: tuple[int, int, int, int],
    c: int,
    inputs: dict[str, Any] | None = None,
    weights: Sequence[float] | None = None,
    changes: dict[str, Any] | None = None,
    **options: Any,
) -> Case:
    norm = batch_norm_act.row(label, shape, weights=weights, changes={"input_bias": None} | (changes or {}))
    gate = csa.row(label, shape, c, **(inputs or {}))
    return _row(_normalised_csa, label, lambda: norm.draw() | gate.draw(), **options)


def _attention(label: str, sizes: tuple[int, ...], changes: dict[str, Any] | None = None, **options: Any) -> Case:
    batch, segments, tokens, heads, head_size, channels = sizes

    def draw() -> dict[str, Any]:
        arguments = {
            "x": torch.randn(batch, segments, tokens, channels),
            "weight": torch.randn(2 * heads * head_size, channels) * channels**-0.5,
            "bias": Parameter(torch.randn(2, heads, head_size)),
            "alpha": Parameter(torch.randn(heads)),
            "prior": Parameter(torch.randn(heads, tokens, tokens) / tokens),
            "beta": Parameter(0.5 + torch.rand(heads)),
            "rope": True,
            "activation": "softmax",
        } | (changes or {})
        return arguments if arguments["rope"] else arguments | {"encoding": torch.randn(tokens, channels)}

    return _row(_projected_attention, label, draw, **options)


def _stack(label: str, shape: tuple[int, ...], absent: bool, **options: Any) -> Case:
    def draw() -> dict[str, Any]:
        qkv, mask = torch.randn(2, *shape[:3], 3, *shape[3:]), torch.rand(shape[:3]) < 0.8 if absent else None
        return {"qkv": qkv.movedim(0, 1), "mask": mask}

    return _row(_stacked_axis_attention, label, draw, **options)


def _stacked_axis_attention(qkv: Tensor, mask: Tensor | None) -> Tensor:
    """With the batch as the first axis, where the contract looks for it."""
    return stacked_axis_attention(qkv.movedim(0, min(1, qkv.ndim - 1)), ("time", "modality"), mask).movedim(0, 1)


CONSTANT = {"values": lambda shape: torch.full(shape, 0.75)}

CASES = [
    _twice("3×8×2×5", batched=("x", "residual")),
    _counting(_twice("evaluation")),
    _twice("alone, on [B,C]"),
    _counting(_twice("ReLU, one past a tile")),
    _twice("contiguous", compiled_offline=BFLOAT16),
    _twice("sample weights, NaN in absent samples", compiled_offline=FLOAT32),
    _twice("mean 1,000"),
    _twice("MAFormer", gpu_only=True, compiled_offline=BFLOAT16),
    _csa("2×8×2×3", (2, 8, 2, 3), 4, batched=("x", "residual")),
    _csa("one consumer, 3 channels in a group, several blocks", (1, 51, 3, 10), 3, changes={"outputs": 1}),
    _csa(
        "evaluation, contiguous", (2, 8, 3, 5), 4, {"memory_format": torch.contiguous_format}, None, {"training": False}
    ),
    _counting(_csa("sample weights", (3, 8, 2, 5), 2, weights=(3, 0, 0.5))),
    _csa("mean 1,000", (1, 16, 5, 7), 4, {"values": lambda shape: 1000 + torch.randn(shape)}),
    _csa("variance below eps", (2, 8, 2, 3), 4, {"values": lambda shape: 0.01 * torch.randn(shape)}),
    _csa("constant", (1, 16, 3, 5), 4, CONSTANT),
    _csa("zeros", (1, 16, 3, 5), 4, {"values": torch.zeros}),
    _csa("MAFormer, width 64", (3, 64, 20, 150), 4, weights=(1, 0, 2), gpu_only=True),
    _csa(
        "MAFormer, width 256",
        (2, 256, 20, 150),
        16,
        batched=("x", "residual"),
        gpu_only=True,
        compiled_offline=BFLOAT16,
    ),
    _attention("2×2×5", (2, 2, 5, 2, 16, 16), batched=("x",)),
    _attention("one residual, an encoding, primes", (1, 3, 37, 3, 6, 7), {"outputs": 2, "rope": False}),
    _attention("fixed β", (2, 2, 5, 2, 16, 16), {"beta": 1.0}),
    _attention("one past a tile", (1, 2, 161, 1, 8, 8)),
    _attention("MAFormer, width 128", (2, 20, 150, 3, 32, 128), batched=("x",), gpu_only=True),
    _attention("MAFormer, width 256", (2, 20, 150, 3, 64, 256), gpu_only=True, compiled_offline=BFLOAT16),
    _stack("small", (2, 3, 2, 2, 16), True, batched=("qkv", "mask")),
    _stack("odd sizes, a long axis", (1, 3, 19, 1, 5), True),
    _stack("past a single tile", (1, 2, 67, 1, 8), True),
    _stack("UCFFormer's grid", (1, 3, 8, 8, 64), False, compiled_offline=BFLOAT16),
]
