from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fastfusion.verify.case import BFLOAT16, FLOAT32, Case


def row(
    label: str,
    shape: tuple[int, int, int, int],
    c: int,
    parts: tuple[int, ...] = (),
    values: Callable[..., Tensor] = torch.randn,
    memory_format: torch.memory_format = torch.channels_last,
    eps: float | None = None,
    **options: Any,
) -> Case:
    def weight(*size: int, scale: float = 1.0) -> Parameter:
        return Parameter(scale * torch.randn(*([len(parts)] if parts else []), *size))

    def draw() -> dict[str, Any]:
        return {
            "x": values(shape).contiguous(memory_format=memory_format),
            **({"parts": parts} if parts else {}),
            **({"eps": eps} if eps else {}),
            "conv1x1_weight": weight(c, c, 1, 1, scale=c**-0.5),
            "conv1x1_bias": weight(c),
            "conv3x3_weight": weight(c, c, 3, 3, scale=c**-0.5),
            "conv3x3_bias": weight(c),
            "gn_weight": weight(c),
            "gn_bias": weight(c),
        }

    return Case("mag" if parts else "csa", label, draw, **options)


NTU_PARTS = (5, 6, 6, 4, 4)
CONTIGUOUS = torch.contiguous_format

CASES = [
    row("2×8×2×3", (2, 8, 2, 3), 4, batched=("x",)),
    row("one position", (2, 8, 1, 1), 4),
    row("one row, one past a tile", (1, 16, 1, 17), 8),
    row("one column", (1, 16, 5, 1), 2),
    row("one channel in a group", (1, 5, 3, 7), 1),
    row("3 channels in a group, several blocks", (1, 51, 5, 19), 3),
    row("24 channels in a group, contiguous", (2, 48, 3, 35), 24, memory_format=CONTIGUOUS),
    row("128 channels in a group", (1, 256, 3, 9), 128, compiled_offline=BFLOAT16),
    row("many strips", (1, 4, 2, 530), 4),
    row("mean 1,000", (1, 16, 5, 7), 4, values=lambda shape: 1000 + torch.randn(shape)),
    row("constant", (1, 16, 3, 5), 4, values=lambda shape: torch.full(shape, 0.75)),
    row("zeros", (1, 16, 3, 5), 4, values=torch.zeros),
    row("MAFormer, width 64", (2, 64, 20, 150), 4, gpu_only=True),
    row("MAFormer, width 128", (2, 128, 20, 150), 8, gpu_only=True, compiled_offline=BFLOAT16),
    row("MAFormer, width 256", (2, 256, 20, 150), 16, batched=("x",), gpu_only=True, compiled_offline=BFLOAT16),
    row("image", (2, 256, 80, 80), 16, gpu_only=True),
    row("image, contiguous", (2, 256, 80, 80), 16, memory_format=CONTIGUOUS, gpu_only=True, compiled_offline=FLOAT32),
    row("two parts", (2, 8, 2, 6), 4, (1, 2), batched=("x",)),
    # The group norm all but cancels the gradient of the gates' bias, unless eps is as large as the variance.
    row("two parts, a large eps", (2, 8, 2, 6), 4, (1, 2), eps=0.5),
    row("five parts, contiguous", (1, 6, 2, 50), 3, NTU_PARTS, memory_format=CONTIGUOUS),
    row("parts of unequal strips", (1, 16, 3, 42), 4, (5, 1, 1)),
    row("MAFormer, width 64", (2, 64, 20, 150), 4, NTU_PARTS, gpu_only=True, compiled_offline=BFLOAT16),
    row("MAFormer, width 128", (2, 128, 20, 150), 8, NTU_PARTS, gpu_only=True),
    row("MAFormer, width 256", (2, 256, 20, 150), 16, NTU_PARTS, batched=("x",), gpu_only=True),
]
