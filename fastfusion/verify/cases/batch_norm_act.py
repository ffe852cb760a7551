from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fastfusion.verify.case import BFLOAT16, FLOAT32, Case


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def row(
    label: str,
    shape: tuple[int, ...],
    values: Callable[..., Tensor] = torch.randn,
    arrange: Callable[[Tensor], Tensor] = _channels_last,
    weights: Sequence[float] | None = None,
    changes: dict[str, Any] | None = None,
    **options: Any,
) -> Case:
    def draw() -> dict[str, Any]:
        x, residual, channels = arrange(values(shape)), arrange(torch.randn(shape)), shape[1]
        sample_weight = None if weights is None else torch.tensor(weights, dtype=torch.float32)
        if sample_weight is not None:
            x[sample_weight == 0] = residual[sample_weight == 0] = torch.nan
        return {
            "x": x,
            "running_mean": torch.randn(channels),
            "running_var": torch.rand(channels) + 0.5,
            "input_bias": Parameter(torch.randn(channels)),
            "weight": Parameter(torch.randn(channels)),
            "bias": Parameter(torch.randn(channels)),
            "training": True,
            "residual": residual,
            "negative_slope": 0.1,
            "sample_weight": sample_weight,
        } | (changes or {})

    return Case("batch_norm_act", label, draw, buffers=("running_mean", "running_var", "sample_weight"), **options)


def _draw_bias_act() -> dict[str, Any]:
    x, residual = _channels_last(torch.randn(4, 5, 3)), torch.randn(4, 5, 3)
    return {"x": x, "bias": Parameter(torch.randn(5)), "residual": residual, "negative_slope": 0.1}


PLAIN = {"residual": None, "input_bias": None, "negative_slope": 1.0}
NO_BIAS = {"input_bias": None}  # sharper, since the reference rounds x + input_bias and the kernels do not

CASES = [
    row("3×8×2×5", (3, 8, 2, 5), batched=("x", "residual")),
    row("evaluation", (3, 8, 7), changes={"training": False}, compiled_offline=BFLOAT16),
    row("alone, on [B,C]", (37, 5), changes=PLAIN),
    row("no running statistics", (3, 8, 7), changes={"running_mean": None, "running_var": None}),
    row("ReLU, one past a tile", (5, 65, 13), changes={"negative_slope": 0.0}),
    row("contiguous", (3, 17, 3, 31), arrange=Tensor.contiguous, compiled_offline=BFLOAT16),
    row("contiguous, in vectors of 4", (3, 5, 14, 14), arrange=Tensor.contiguous, weights=(1, 0, 2)),
    row("channels in vectors of 2", (3, 70, 9)),
    row("sample weights, NaN in absent samples", (4, 32, 5, 9), weights=(0, 3, 1, 0.5), compiled_offline=FLOAT32),
    row("sample weights, contiguous", (4, 3, 80), arrange=Tensor.contiguous, weights=(1, 0, 2, 1)),
    row("sample weights, evaluation", (2, 8, 5), weights=(0, 2), changes={"training": False}),
    row("every sample absent", (2, 8, 5), weights=(0, 0)),
    row("mean 1,000", (4, 16, 300), lambda shape: 1000 + torch.randn(shape), changes=PLAIN),
    row("mean 1,000, with everything", (4, 16, 300), lambda shape: 1000 + torch.randn(shape)),
    row("constant", (4, 16, 30), lambda shape: torch.full(shape, 0.75)),
    row("constant, no input bias", (4, 16, 30), lambda shape: torch.full(shape, 0.75), changes=NO_BIAS),
    row("zeros", (4, 16, 30), torch.zeros),
    row("zeros, no input bias", (4, 16, 30), torch.zeros, changes=NO_BIAS),
    row("MAFormer", (16, 256, 20, 150), gpu_only=True, compiled_offline=BFLOAT16),
    Case("bias_act", "4×5×3", _draw_bias_act, batched=("x", "residual"), compiled_offline=BFLOAT16),
]
