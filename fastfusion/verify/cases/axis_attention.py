"""The kernels are those of `beta_attention`; these cases add the two axes, absent queries and shared tiles."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastfusion.verify.case import BFLOAT16, FLOAT32, Case


def _draw(
    shape: tuple[int, ...],
    axis: str,
    packed: bool = True,
    absent: bool = False,
    values: Callable[[Tensor], Tensor] = lambda x: x,
    **options: Any,
) -> dict[str, Any]:
    """Absent tokens hold NaN, and include a whole modality and a whole step."""
    qkv = torch.stack([values(torch.randn(shape)), values(torch.randn(shape)), torch.randn(shape)], dim=3)
    if absent:
        mask = torch.rand(shape[:3]) < 0.75
        mask[0, 0], mask[-1, :, -1] = False, False
        qkv[~mask] = torch.nan
        options["mask"] = mask
    tensors = {"qkv": qkv} if packed else {name: x.contiguous() for name, x in zip("qkv", qkv.unbind(3), strict=True)}
    return {**tensors, "axis": axis, **options}


def _case(
    label: str,
    shape: tuple[int, ...],
    axis: str,
    offline: tuple[torch.dtype, ...] = (),
    gpu_only: bool = False,
    **options: Any,
) -> Case:
    operator = "axis_attention_packed" if options.get("packed", True) else "axis_attention"
    return Case(
        operator,
        f"{axis}, {label}",
        partial(_draw, shape, axis, **options),
        compiled_offline=offline,
        gpu_only=gpu_only,
    )


def _small(axis: str, packed: bool) -> dict[str, Any]:
    return _draw((2, 3, 2, 2, 16), axis, packed, mask=torch.rand(2, 3, 2) < 0.8)


CASES = [
    Case("axis_attention", "small", partial(_small, "modality", False), batched=("q", "k", "v", "mask")),
    Case("axis_attention_packed", "small", partial(_small, "time", True), batched=("qkv", "mask")),
    _case("UCFFormer's grid", (1, 3, 8, 8, 64), "modality", offline=BFLOAT16 + FLOAT32),
    _case("UCFFormer's grid", (1, 3, 8, 8, 64), "time"),
    _case("one token", (2, 1, 5, 4, 8), "modality"),
    _case("2 tokens, odd head size", (2, 2, 7, 3, 5), "modality", packed=False, scale=0.7),
    _case("4 tokens, D = 128", (1, 4, 3, 2, 128), "modality"),
    _case("5 tokens, some absent", (2, 5, 4, 2, 24), "modality", absent=True),
    _case("7 tokens, some absent", (2, 3, 7, 3, 16), "time", absent=True, packed=False),
    _case("17 tokens, some absent", (1, 2, 17, 2, 40), "time", absent=True),
    _case("128 tokens", (1, 2, 128, 1, 64), "time"),
    _case("67 tokens, some absent", (1, 67, 2, 1, 16), "modality", offline=BFLOAT16, absent=True),
    _case("257 tokens, some absent", (1, 2, 257, 1, 16), "time", offline=BFLOAT16 + FLOAT32, absent=True),
    _case("3,001 tokens, some absent", (2, 2, 3001, 2, 64), "time", absent=True, gpu_only=True),
    _case("logits of ±1e4", (2, 3, 4, 2, 16), "modality", values=lambda x: 55 * x),
    _case("mean 1,000", (2, 3, 4, 2, 16), "time", values=lambda x: x + 1000),
    _case("mean 1,000, a small scale", (2, 3, 4, 2, 16), "time", values=lambda x: x + 1000, scale=1e-3),
    _case("constant q and k", (1, 3, 4, 2, 16), "time", values=torch.ones_like),
    _case("all-zero q and k", (1, 3, 4, 2, 16), "modality", values=torch.zeros_like),
]
