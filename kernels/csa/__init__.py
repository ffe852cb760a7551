"""Launchers of CSA and MAG. docs/operators/csa.md derives the form that the kernels compute."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastfusion.kernels.common.constants import constants
from fastfusion.kernels.common.dense import contiguous, dense
from fastfusion.kernels.csa import backward_kernels, forward_kernels
from fastfusion.kernels.csa.settings import settings
from fastfusion.kernels.csa.weight_gradients import csa_weight_gradients
from fastfusion.kernels.runtime.launch import ceil_div, launch, scratch
from fastfusion.kernels.runtime.replay import replayed
from fastfusion.shapes import CsaBuffers, empty_like_dense


class _Launcher:
    """Works out each kernel's grid for one x, and appends the sizes that all of them take."""

    def __init__(self, x: Tensor, parts: Sequence[int], c: int) -> None:
        self.x, (self.batch, self.channels, self.height, self.width) = x, x.shape
        self.parts = max(len(parts), 1)
        self.widest = self.width // sum(parts) * max(parts) if parts else self.width
        self.settings = settings(x, c, parts)

    def strips(self, name: str) -> tuple[int, int]:
        """How many strips of columns a kernel cuts the widest part into, and their width."""
        lines = self.settings[name][0].lines
        return ceil_div(self.widest, lines), lines

    def scratch(self, *shape: int) -> Tensor:
        return scratch(self.x.new_empty((self.batch, *shape), dtype=torch.float32))

    def run(self, kernel: Any, name: str, tiles: int, tensors: Sequence[Any], *scalars: float) -> None:
        tiling, options = self.settings[name]
        grid = (self.batch * self.parts * tiles * tiling.blocks,)
        launch(kernel, grid, *tensors, self.height, self.width, *scalars, constants(tiling), **options)

    def along_rows(self, kernel: Any, name: str, *tensors: Tensor) -> None:
        self.run(kernel, name, ceil_div(self.height, self.settings[name][0].lines), tensors)

    def along_columns(self, kernel: Any, name: str, *tensors: Tensor | None) -> None:
        strips, _ = self.strips(name)
        self.run(kernel, name, strips, tensors, strips)


@replayed
def forward(x: Tensor, parts: list[int], eps: float, *weights: Tensor) -> tuple[Tensor, ...]:
    conv1x1_weight, conv1x1_bias, *other_weights = (weight.contiguous() for weight in weights)
    c, y = weights[-1].shape[-1], empty_like_dense(x)
    logit, means, gates, summary, stencil = saved = CsaBuffers.empty(x, len(parts), c)
    kernels, x = _Launcher(x, parts, c), dense(x)
    strips, strip = kernels.strips("column_gates")
    strip_sums = kernels.scratch(kernels.parts, strips, 3, kernels.channels)

    gating = (x, conv1x1_weight, conv1x1_bias, means, gates)
    kernels.along_rows(forward_kernels.csa_row_gates, "row_gates", *gating)
    kernels.along_columns(forward_kernels.csa_column_gates, "column_gates", *gating, strip_sums)
    summarising = (x, means, strip_sums, *other_weights, summary, stencil)
    kernels.run(forward_kernels.csa_summary, "summary", 1, summarising, strips, eps, strip)
    kernels.along_columns(forward_kernels.csa_output, "output", x, gates, summary, stencil, y, logit)
    return y, *saved


def backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    dx, dsmall, dconv3x3 = _gradients_by_sample(*arguments)
    return dx, dsmall.sum((0, 1)), dconv3x3.sum(0)


@replayed
def _gradients_by_sample(
    dy: Tensor,
    x: Tensor,
    parts: list[int],
    weights: list[Tensor],
    saved: list[Tensor],
    y: Tensor | None,
    norm_gradients: Tensor | None,
    sample_weight: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """With the output y, dy and `norm_gradients` are what `batch_norm.backward` gives for a norm of it, short of dx."""
    conv1x1_weight, _, conv3x3_weight, conv3x3_bias, gn_weight, gn_bias = (weight.contiguous() for weight in weights)
    logit, means, gates, summary, stencil = saved
    c, dx = gn_bias.shape[-1], empty_like_dense(x)
    kernels, dy, x = _Launcher(x, parts, c), dense(dy, x), dense(x)
    dt, dsummary, dgates = (kernels.scratch(*like.shape[1:]) for like in (logit, summary, gates))
    drows = kernels.scratch(kernels.parts, kernels.height, kernels.channels)

    strips, strip = kernels.strips("logit_gradient")
    strip_sums = kernels.scratch(kernels.parts, strips, 2, kernels.channels)
    true_dy = None if y is None else scratch(empty_like_dense(x))
    tensors: tuple[Tensor, ...] = (dy, x, logit, gates, summary, dt, strip_sums)
    through_norm = (None if y is None else dense(y, x), *contiguous(norm_gradients, sample_weight), true_dy)
    kernels.along_columns(backward_kernels.csa_logit_gradient, "logit_gradient", *tensors, *through_norm)
    dy = dy if true_dy is None else true_dy
    tensors = (strip_sums, summary, conv3x3_weight, gn_weight, gn_bias, dsummary)
    kernels.run(backward_kernels.csa_summary_gradient, "summary", 1, tensors, strips, strip)
    tensors = (x, dt, gates, summary, dsummary, conv1x1_weight, dgates, drows)
    kernels.along_rows(backward_kernels.csa_row_gradient, "row_gradient", *tensors)

    (strips, strip), (tiling, _) = kernels.strips("input_gradient"), kernels.settings["input_gradient"]
    dstencil = kernels.scratch(kernels.parts, strips, tiling.blocks, 9, c)
    tensors = (dy, x, logit, dt, gates, summary, dsummary, stencil, conv1x1_weight, drows, dgates, dstencil, dx)
    kernels.along_columns(backward_kernels.csa_input_gradient, "input_gradient", *tensors)

    dsmall, dconv3x3 = kernels.scratch(9, kernels.parts * c * (c + 4)), kernels.scratch(conv3x3_weight.numel())
    tensors = (dgates, means, summary, dsummary, dstencil, conv3x3_weight, conv3x3_bias, gn_bias, dsmall, dconv3x3)
    sizes = (kernels.height, kernels.width, strips, tiling.blocks, strip)
    tiling, options = kernels.settings["weight_gradients"]
    launch(csa_weight_gradients, (kernels.batch * kernels.parts * 9,), *tensors, *sizes, constants(tiling), **options)
    return dx, dsmall, dconv3x3
