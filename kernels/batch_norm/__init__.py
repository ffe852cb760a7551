"""Launchers of `batch_norm_act` and `bias_act`."""

from math import prod

import torch
from torch import Tensor

from fastfusion.kernels.batch_norm import normalise_kernels
from fastfusion.kernels.batch_norm.statistics_kernels import MAX_CHUNKS, batch_norm_moments, batch_norm_statistics
from fastfusion.kernels.batch_norm.tiles import Tiling
from fastfusion.kernels.common.alignment import alignment
from fastfusion.kernels.common.constants import constants
from fastfusion.kernels.common.dense import contiguous, dense
from fastfusion.kernels.runtime.launch import ceil_div, gpu, launch, scratch
from fastfusion.kernels.runtime.replay import replayed
from fastfusion.shapes import NORM_GRADIENT_ROWS, channels_last, empty_like_dense, empty_signs, norm_tile

_SECOND_STAGE_CHANNELS = 4


def _plan(x: Tensor, resident: int = 4) -> tuple[tuple[int, int, int], Tiling, int, tuple[int, int]]:
    """Sizes (B, C, positions), the tiling, the tile count, and the grid of a reduction: (channel blocks, chunks).

    The reduction gives each multiprocessor `resident` programs.
    """
    sizes, row_axis = (*x.shape[:2], prod(x.shape[2:])), 0 if channels_last(x) else 1
    tiling = Tiling(*norm_tile(x), row_axis, alignment(sizes[1 + row_axis]))
    row_blocks, blocks = ceil_div(sizes[0] * sizes[2], tiling.rows), ceil_div(sizes[1], tiling.channels)
    chunks = min(row_blocks, max(resident * gpu(x).multiprocessors // blocks, 1), MAX_CHUNKS.value)
    return (sizes[0], sizes[1], sizes[2]), constants(tiling), row_blocks * blocks, (blocks, chunks)


@replayed
def statistics(
    x: Tensor,
    sample_weight: Tensor | None,
    input_bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    momentum: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and biased variance of x and the sum of the weights. Updates the running statistics and `batches`."""
    sizes, tiling, _, grid = _plan(x)
    channels, chunks = sizes[1], grid[1]
    sample_weight, input_bias = contiguous(sample_weight, input_bias)
    partials = scratch(x.new_empty((max(chunks, 1), 3, channels), dtype=torch.float32))
    mean, var, count = (x.new_empty(size, dtype=torch.float32) for size in (channels, channels, 1))
    launch(batch_norm_moments, grid, dense(x), sample_weight, partials, *sizes, tiling)
    strides = (0 if running is None else running.stride(0) for running in (running_mean, running_var))
    tensors = (partials, input_bias, mean, var, count, running_mean, running_var, batches)
    second_stage = (ceil_div(channels, _SECOND_STAGE_CHANNELS),)
    launch(batch_norm_statistics, second_stage, *tensors, *strides, chunks, channels, momentum, _SECOND_STAGE_CHANNELS)
    return mean, var, count


@replayed
def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    input_bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    count: Tensor | None,
    sample_weight: Tensor | None,
    eps: float,
    negative_slope: float,
) -> tuple[Tensor, Tensor]:
    """A `count` says that the statistics came from x, where the input's bias cancels."""
    sizes, tiling, tiles, _ = _plan(x)
    y, signs = empty_like_dense(x), empty_signs(x, negative_slope)
    bias, *norm = contiguous(bias, weight, input_bias if count is None else None, mean, var, sample_weight)
    tensors = (None if residual is None else dense(residual, x), bias, y, None if negative_slope == 1 else signs, *norm)
    launch(normalise_kernels.batch_norm_output, (tiles,), dense(x), *tensors, *sizes, eps, negative_slope, tiling)
    return y, signs


@replayed
def backward(
    dy: Tensor,
    other_dy: Tensor | None,
    x: Tensor,
    signs: Tensor,
    weight: Tensor | None,
    input_bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    count: Tensor | None,
    sample_weight: Tensor | None,
    eps: float,
    negative_slope: float,
    for_x: bool,
    for_g: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """dx; g, which is dy + other_dy under the activation and so the residual's gradient; and the per-channel results.

    Those not asked for are empty.
    """
    # The pass that sums keeps g if that saves reading two gradients again, or if it is the only pass.
    kept_early = other_dy is not None or not for_x
    sizes, tiling, tiles, grid = _plan(x, 3 if kept_early else 4)  # it then needs over 128 registers
    channels, chunks, training = sizes[1], grid[1], count is not None
    partials = scratch(x.new_empty((max(chunks, 1), 2, channels), dtype=torch.float32))
    gradients = x.new_empty((NORM_GRADIENT_ROWS, channels), dtype=torch.float32)
    weight, input_bias, mean, var, sample_weight = contiguous(weight, input_bias, mean, var, sample_weight)
    dy, other_dy, x = dense(dy, x), None if other_dy is None else dense(other_dy, x), dense(x)
    bits, geometry = None if negative_slope == 1 else signs, (sample_weight, *sizes, negative_slope, tiling)
    g = scratch(empty_like_dense(x)) if for_g or kept_early else None

    summing = (g if kept_early else None, partials, bits, None if training else input_bias, mean)
    launch(normalise_kernels.batch_norm_gradient_sums, grid, dy, other_dy, x, *summing, *geometry)
    finishing = (partials, weight, mean, var, count, gradients, chunks, channels, eps, _SECOND_STAGE_CHANNELS)
    launch(normalise_kernels.batch_norm_weight_gradients, (ceil_div(channels, _SECOND_STAGE_CHANNELS),), *finishing)
    dx = empty_like_dense(x) if for_x else x.new_empty(0)
    if for_x:
        source, late = (g, (None, None)) if g is not None and kept_early else (dy, (g, bits))
        tensors = (x if training else None, gradients, dx, *late)
        launch(normalise_kernels.batch_norm_input_gradient, (tiles,), source, *tensors, *geometry)
    return dx, g if g is not None and for_g else x.new_empty(0), gradients
