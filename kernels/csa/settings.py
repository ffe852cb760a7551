"""Launch settings of CSA's kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastfusion.kernels.csa.tiles import Tiling
from fastfusion.kernels.runtime.launch import Gpu, ceil_div, gpu, power_of_two
from fastfusion.kernels.runtime.tuned import rule, tuned
from fastfusion.shapes import channels_last as is_channels_last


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
_CHOICES = {"channels": (4, 8, 16, 32, 64, 128), "lines": (2, 4, 8, 16, 32), "per_thread": (4, 8, 16)}
_ALONG_ROWS = _CHOICES | {"steps": (1, 2, 4, 8, 16, 32), "unroll": (1, 2, 4)}
_PREFETCHING = _CHOICES | {"prefetch": (0, 2, 4, 8)}
CHOICES = {
    "row_gates": _ALONG_ROWS,
    "column_gates": _CHOICES | {"unroll": (1, 2, 4)},
    "output": _PREFETCHING,
    "logit_gradient": _PREFETCHING,
    "row_gradient": _ALONG_ROWS,
    "input_gradient": _PREFETCHING | {"unroll": (1, 2, 4)},
}

Settings = dict[str, tuple[Tiling, dict[str, int | None]]]


def settings(x: Tensor, c: int, parts: Sequence[int]) -> Settings:
    """Each kernel's tiling and launch options."""
    return _settings(x.shape[1:], c, tuple(parts), is_channels_last(x), x.dtype, gpu(x))


@rule
def _settings(
    sample: torch.Size, c: int, parts: tuple[int, ...], channels_last: bool, dtype: torch.dtype, gpu: Gpu
) -> Settings:
    channels, lanes, chosen = sample[0], power_of_two(c), {}
    call = f"{list(sample)}, groups of {c}, parts {list(parts)}, {channels_last=}, {dtype}"
    for name, setting in (CHANNELS_LAST if channels_last else CONTIGUOUS).items():
        if c % 4 and c > 8 and name in ("output", "input_gradient"):
            # Such groups load one or two channels at a time, and the addresses of eight elements spill.
            setting = setting._replace(per_thread=4)
        setting = Setting(**tuned(f"csa {name}: {call}", setting._asdict(), CHOICES.get(name, {}), gpu))
        width = max(min(setting.channels, power_of_two(channels // c) * lanes), lanes, 16 // setting.lines)
        groups, lines = width // lanes, max(setting.lines // max(width // 64, 1), 1)
        blocks = ceil_div(channels // c, groups)
        geometry = (channels_last, max(len(parts), 1), sum(parts), parts)
        tiling = Tiling(
            channels, c, lanes, groups, blocks, *geometry, lines, setting.steps, setting.prefetch, setting.unroll
        )
        per_thread = min(setting.per_thread, max(lanes, 4)) if channels_last else setting.per_thread
        warps = lines * setting.steps * width // (32 * per_thread)
        warps = min(max(warps, lanes // 16, 1), 8)  # wide groups need threads for their c×c weights
        # On a constant input u − mean must be exactly 0, as rstd magnifies it; a fused multiply-add leaves a residue.
        options = {"num_warps": warps, "maxnreg": setting.registers, "enable_fp_fusion": name != "logit_gradient"}
        chosen[name] = tiling, options
    return chosen
