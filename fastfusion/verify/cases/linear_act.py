"""Cases of `linear_act`."""

from functools import partial
from typing import Any

import torch
from torch.nn import Parameter

from fastfusion.verify.case import BFLOAT16, FLOAT32, Case


def _draw(
    *shape: int, outputs: int, stacked: bool = False, gelu: bool = False, spread: float = 1.0, master: bool = True
) -> dict[str, Any]:
    layer = (shape[0], outputs) if stacked else (outputs,)
    weight, bias = torch.randn(*layer, shape[-1]) / shape[-1] ** 0.5, torch.randn(layer)
    if master:
        weight, bias = Parameter(weight), Parameter(bias)
    return {"x": spread * torch.randn(shape), "weight": weight, "bias": bias, "gelu": gelu}


_case = partial(Case, "linear_act")
_stack = partial(_draw, stacked=True)

CASES = [
    _case(
        "3×7×24 to 16, GELU",
        partial(_draw, 3, 7, 24, outputs=16, gelu=True),
        batched=("x",),
        compiled_offline=FLOAT32,
    ),
    _case("two stacks, one past a tile", partial(_stack, 2, 65, 272, outputs=48), compiled_offline=BFLOAT16),
    _case("prime sizes, GELU", partial(_stack, 3, 19, 67, outputs=37, gelu=True)),
    _case("a classifier's few rows", partial(_draw, 8, 272, outputs=27, gelu=True), compiled_offline=BFLOAT16),
    _case("many rows", partial(_draw, 1031, 16, outputs=16, gelu=True), compiled_offline=BFLOAT16),
    _case("many deep rows", partial(_stack, 2, 513, 128, outputs=3, gelu=True), compiled_offline=FLOAT32),
    _case("one of everything", partial(_draw, 1, outputs=1)),
    _case("weights in the input's dtype", partial(_draw, 20, 32, outputs=16, master=False)),
    _case("inputs of ±1e4, GELU", partial(_draw, 20, 16, outputs=16, gelu=True, spread=2e3)),
    _case("all zero, GELU", partial(_draw, 4, 16, outputs=16, gelu=True, spread=0.0)),
    _case("q, k and v at batch 8", partial(_stack, 2, 192, 512, outputs=1536), gpu_only=True),
    _case("feed-forward at batch 8", partial(_stack, 2, 192, 512, outputs=512, gelu=True), gpu_only=True),
    _case("classifier at batch 8", partial(_draw, 8, 4096, outputs=512, gelu=True), gpu_only=True),
    _case("feed-forward at batch 512", partial(_stack, 2, 12288, 512, outputs=512, gelu=True), gpu_only=True),
]
