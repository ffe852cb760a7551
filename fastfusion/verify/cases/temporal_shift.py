"""Cases of `temporal_shift`."""

from functools import partial
from typing import Any

import torch

from fastfusion.verify.case import BFLOAT16, Case


def _draw(*shape: int, channels_last: bool = False, divisor: int = 8) -> dict[str, Any]:
    x = torch.randn(shape)
    return {"x": x.movedim(2, -1).contiguous().movedim(-1, 2) if channels_last else x, "divisor": divisor}


_case = partial(Case, "temporal_shift")

CASES = [
    _case("2×3×16×3×2", partial(_draw, 2, 3, 16, 3, 2), batched=("x",), compiled_offline=BFLOAT16),
    _case("channels-last, past a tile", partial(_draw, 2, 4, 64, 3, 11, channels_last=True), compiled_offline=BFLOAT16),
    _case("prime sizes, thirds", partial(_draw, 1, 5, 13, 7, 3, channels_last=True, divisor=3)),
    _case("one step", partial(_draw, 3, 1, 8, 2, 2)),
    _case("too few channels to shift", partial(_draw, 2, 2, 7, 1, 1)),
    _case("ResNet-50's first stage", partial(_draw, 2, 8, 256, 56, 56, channels_last=True), gpu_only=True),
]
