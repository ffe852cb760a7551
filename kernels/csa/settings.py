"""Launch settings of CSA's kernels."""

from functools import cache
from typing import NamedTuple

from fastfusion.kernels.csa.tiles import Tiling
from fastfusion.kernels.launch import ceil_div, power_of_two


class Setting(NamedTuple):
    channels: int  # in a tile, unless one group is wider
    lines: int
    steps: int
    per_thread: int  # elements of a tile, which decides the warps
    stages: int


CHANNELS_LAST = {
    "row_gates": Setting(64, 4, 8, 16, 3),
    "column_gates": Setting(64, 16, 1, 8, 3),
    "summary": Setting(64, 16, 1, 8, 1),
    "output": Setting(64, 16, 1, 8, 3),
    "logit_gradient": Setting(64, 16, 1, 8, 3),
    "row_gradient": Setting(64, 4, 8, 16, 3),
    "input_gradient": Setting(64, 16, 1, 8, 3),
}
# MAG's parts are 24 to 36 columns wide, which narrow strips cover with less waste.
BY_PART = {
    name: setting._replace(lines=8) if setting.steps == 1 else setting for name, setting in CHANNELS_LAST.items()
}
CONTIGUOUS = {
    "row_gates": Setting(16, 4, 32, 16, 1),
    "column_gates": Setting(16, 32, 1, 4, 1),
    "summary": Setting(64, 16, 1, 8, 1),
    "output": Setting(16, 32, 1, 4, 1),
    "logit_gradient": Setting(16, 32, 1, 4, 1),
    "row_gradient": Setting(16, 4, 32, 16, 1),
    "input_gradient": Setting(16, 32, 1, 4, 1),
}


@cache
def settings(
    channels: int, c: int, parts: tuple[int, ...], channels_last: bool
) -> dict[str, tuple[Tiling, dict[str, int]]]:
    """Each kernel's tiling and launch options."""
    lanes, chosen = power_of_two(c), {}
    for name, setting in (CONTIGUOUS if not channels_last else BY_PART if parts else CHANNELS_LAST).items():
        width = max(min(setting.channels, power_of_two(channels // c) * lanes), lanes, 16)
        groups, lines = width // lanes, max(setting.lines // max(width // setting.channels, 1), 1)
        blocks = ceil_div(channels // c, groups)
        geometry = (channels_last, max(len(parts), 1), sum(parts), parts)
        tiling = Tiling(channels, c, lanes, groups, blocks, *geometry, lines, setting.steps, setting.stages)
        warps = lines * setting.steps * width // (32 * setting.per_thread)
        warps = min(max(warps, lanes // 16, 1), 8)  # wide groups need threads for their c×c weights
        # On a constant input u − mean must be exactly 0, as rstd magnifies it; a fused multiply-add leaves a residue.
        chosen[name] = tiling, {"num_warps": warps, "enable_fp_fusion": name != "logit_gradient"}
    return chosen
