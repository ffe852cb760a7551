"""Launch settings of pooled attention's products."""

from functools import cache
from typing import NamedTuple

from fastfusion.kernels.launch import ceil_div
from fastfusion.kernels.pooled_attention.products import Tiling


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


@cache
def settings(product: str, tokens: int, half: bool, precision: str, capability: int) -> tuple[Tiling, dict[str, int]]:
    """The tiling and the launch options for a product with `tokens` columns."""
    setting, tiles = (HALF[product], HALF_TOKEN_TILES) if half else (FLOAT32, FLOAT32_TOKEN_TILES)
    if half and setting.rows == 128 and capability != 90:  # only Hopper multiplies straight from shared memory
        setting = setting._replace(warps=8)
    # Each tile also reloads the other operand, which costs about as much as 32 more tokens.
    tile = min(tiles, key=lambda tile: ceil_div(tokens, sum(tile)) * (sum(tile) + 32))
    return Tiling(setting.rows, *tile, setting.depth, precision), {
        "num_warps": setting.warps,
        "num_stages": setting.stages,
    }
