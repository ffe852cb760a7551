"""Launch settings of pooled attention's products."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastfusion.kernels.pooled_attention.products import Tiling
from fastfusion.kernels.runtime.launch import Gpu, ceil_div, dot_precision, gpu
from fastfusion.kernels.runtime.tuned import rule, tuned


class Setting(NamedTuple):
    rows: int
    depth: int
    warps: int
    stages: int


HALF = {
    "scores": Setting(64, 64, 4, 3),
    "output": Setting(128, 32, 4, 3),
    "dx": Setting(128, 32, 8, 5),
    "dmap": Setting(128, 64, 4, 3),
    "dqk": Setting(64, 32, 4, 5),
}
HALF_TOKEN_TILES = ((128, 32), (128, 0), (64, 32), (64, 0), (32, 0), (16, 0))
# Exact float32 runs outside the tensor cores, where large tiles spill.
FLOAT32 = Setting(64, 16, 4, 2)
FLOAT32_TOKEN_TILES = ((64, 16), (64, 0), (32, 0), (16, 0))
CHOICES = {"rows": (32, 64, 128), "depth": (16, 32, 64, 128), "warps": (2, 4, 8), "stages": (1, 2, 3, 4, 5)}


def settings(product: str, tokens: int, x: Tensor) -> tuple[Tiling, dict[str, int]]:
    """The tiling and the launch options for a product with `tokens` columns, and an operand x[B,H,any,S,C]."""
    return _settings(product, tokens, x.shape[3:], x.dtype, dot_precision(x), gpu(x))


@rule
def _settings(
    product: str, tokens: int, features: torch.Size, dtype: torch.dtype, precision: str, gpu: Gpu
) -> tuple[Tiling, dict[str, int]]:
    half = dtype != torch.float32
    setting, tiles = (HALF[product], HALF_TOKEN_TILES) if half else (FLOAT32, FLOAT32_TOKEN_TILES)
    if half and setting.rows == 128 and gpu.capability != 90:  # only Hopper multiplies straight from shared memory
        setting = setting._replace(warps=8)
    site = f"pooled attention {product}: {tokens} tokens of {list(features)}, {dtype}, {precision}"
    setting = Setting(**tuned(site, setting._asdict(), CHOICES, gpu))
    # Each tile also reloads the other operand, which costs about as much as 32 more tokens.
    tile = min(tiles, key=lambda tile: ceil_div(tokens, sum(tile)) * (sum(tile) + 32))
    options = {"num_warps": setting.warps, "num_stages": setting.stages}
    return Tiling(setting.rows, *tile, setting.depth, precision), options
