"""Cases of `add_layer_norm`."""

from functools import partial
from typing import Any

import torch
from torch.nn import Parameter

from fastfusion import ops
from fastfusion.verify.case import BFLOAT16, FLOAT32, Case, apart


def _draw(*shape: int, stacked: bool = False, mean: float = 0.0, spread: float = 1.0) -> dict[str, Any]:
    affine = (shape[0], shape[-1]) if stacked else (shape[-1],)
    return {
        "x": spread * torch.randn(shape),
        "residual": mean + spread * torch.randn(shape),
        "weight": Parameter(torch.randn(affine)),
        "bias": Parameter(torch.randn(affine)),
    }


def _with_float32_stream(*shape: int) -> dict[str, Any]:
    return _draw(*shape, stacked=True) | {"residual": Parameter(torch.randn(shape))}


_case = partial(Case, "add_layer_norm")

CASES = [
    _case("3×5×24", partial(_draw, 3, 5, 24), batched=("x", "residual"), compiled_offline=FLOAT32),
    _case("two stacks, float32 stream", partial(_with_float32_stream, 2, 9, 512), compiled_offline=BFLOAT16),
    _case("two stacks, one dtype", partial(_draw, 2, 9, 512, stacked=True), compiled_offline=BFLOAT16),
    _case("unequal gradients", partial(_draw, 3, 5, 24), fusion=lambda **given: apart(ops.add_layer_norm(**given))),
    _case("prime sizes", partial(_draw, 3, 67, 37, stacked=True)),
    _case("one channel", partial(_draw, 4, 1)),
    _case("one past a tile", partial(_draw, 3, 2049), compiled_offline=(torch.float16,)),
    _case("the most channels", partial(_draw, 2, 8192), compiled_offline=BFLOAT16),
    _case("mean 1,000", partial(_draw, 6, 96, mean=1000.0)),
    _case("constant", partial(_draw, 4, 48, mean=3.0, spread=0.0)),
    _case("all zero", partial(_draw, 4, 48, spread=0.0)),
    _case("UCFFormer at batch 512", partial(_with_float32_stream, 2, 12288, 512), gpu_only=True),
]
