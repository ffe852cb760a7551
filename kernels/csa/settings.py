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
    prefetch: int
    unroll: int = 1
    registers: int | None = None


CHANNELS_LAST = {
    "row_gates": Setting(64, 4, 4, 8, 0, 4),
    "column_gates": Setting(64, 8, 1, 8, 0, 2),
    "summary": Setting(64, 4, 1, 4, 0),
    "output": Setting(64, 8, 1, 8, 4, 1, 168),
    "logit_gradient": Setting(64, 8, 1, 8, 4),
    "row_gradient": Setting(64, 4, 2, 8, 0, 4),
    "input_gradient": Setting(64, 8, 1, 8, 4, 4),
    "weight_gradients": Setting(64, 4, 1, 8, 0),
}
CONTIGUOUS = {
    **CHANNELS_LAST,
    "row_gates": Setting(4, 8, 16, 16, 0, 2),
    "column_gates": Setting(4, 16, 1, 8, 0, 2),
    "output": Setting(4, 16, 1, 4, 0),
    "logit_gradient": Setting(4, 16, 1, 8, 0),
    "row_gradient": Setting(4, 2, 16, 8, 0),
    "input_gradient": Setting(4, 16, 1, 4, 0, 4),
}


@cache
def settings(
    channels: int, c: int, parts: tuple[int, ...], channels_last: bool
) -> dict[str, tuple[Tiling, dict[str, int | None]]]:
    """Each kernel's tiling and launch options."""
    lanes, chosen = power_of_two(c), {}
    for name, setting in (CHANNELS_LAST if channels_last else CONTIGUOUS).items():
        width = max(min(setting.channels, power_of_two(channels // c) * lanes), lanes, 16 // setting.lines)
        groups, lines = width // lanes, max(setting.lines // max(width // 64, 1), 1)
        blocks = ceil_div(channels // c, groups)
        geometry = (channels_last, max(len(parts), 1), sum(parts), parts)
        tiling = Tiling(
            channels, c, lanes, groups, blocks, *geometry, lines, setting.steps, setting.prefetch, setting.unroll
        )
        warps = (
            lines
            * setting.steps
            * width
            // (32 * (min(setting.per_thread, max(lanes, 4)) if channels_last else setting.per_thread))
        )
        warps = min(max(warps, lanes // 16, 1), 8)  # wide groups need threads for their c×c weights
        # On a constant input u − mean must be exactly 0, as rstd magnifies it; a fused multiply-add leaves a residue.
        chosen[name] = (
            tiling,
            {"num_warps": warps, "maxnreg": setting.registers, "enable_fp_fusion": name != "logit_gradient"},
        )
    return chosen
