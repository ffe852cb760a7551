"""Residual addition with layer norm. A program holds whole rows, so each pass reads its inputs once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfusion.kernels.common.column_sums import sum_shares
from fastfusion.kernels.common.dense import contiguous
from fastfusion.kernels.runtime.launch import ceil_div, gpu, launch, power_of_two, scratch
from fastfusion.kernels.runtime.replay import replayed

TILE = 2048  # elements: 16 for each thread of four warps


@triton.jit
def _standardise(
    total: tl.tensor, inside: tl.tensor, eps: tl.tensor, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    centred = tl.where(inside, total - tl.sum(total, 1)[:, None] / CHANNELS, 0.0)
    # Removes the rounding error of the first mean, which matters when the mean is far larger than the spread.
    centred = tl.where(inside, centred - tl.sum(centred, 1)[:, None] / CHANNELS, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / CHANNELS + eps)
    return centred * inverse_deviation, inverse_deviation


@triton.jit(do_not_specialize=["rows"])
def add_layer_norm_forward(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    total_ptr: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    stack = tl.program_id(1)
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    channel = tl.arange(0, BLOCK_CHANNELS)[None, :]
    inside = (row < rows) & (channel < CHANNELS)
    offset = (stack.to(tl.int64) * rows + row) * CHANNELS + channel
    weight = tl.load(weight_ptr + stack * CHANNELS + channel, channel < CHANNELS).to(tl.float32)
    bias = tl.load(bias_ptr + stack * CHANNELS + channel, channel < CHANNELS).to(tl.float32)
    total = tl.load(x_ptr + offset, inside, 0.0).to(tl.float32) + tl.load(residual_ptr + offset, inside, 0.0)
    total = total.to(total_ptr.dtype.element_ty)  # the backward pass sees this rounded sum
    tl.store(total_ptr + offset, total, inside)
    standard, _ = _standardise(total.to(tl.float32), inside, eps, CHANNELS)
    tl.store(normed_ptr + offset, standard * weight + bias, inside)


@triton.jit(do_not_specialize=["rows"])
def add_layer_norm_backward(
    d_normed_ptr: tl.tensor,
    d_total_ptr: tl.tensor,
    total_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    d_residual_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    stack = tl.program_id(1)
    channel = tl.arange(0, BLOCK_CHANNELS)[None, :]
    weight = tl.load(weight_ptr + stack * CHANNELS + channel, channel < CHANNELS, 0.0).to(tl.float32)
    d_weight = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    d_bias = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    first = tl.program_id(0).to(tl.int64) * BLOCK_ROWS
    while first < rows:
        row = first + tl.arange(0, BLOCK_ROWS)[:, None]
        inside = (row < rows) & (channel < CHANNELS)
        offset = (stack.to(tl.int64) * rows + row) * CHANNELS + channel
        total = tl.load(total_ptr + offset, inside, 0.0).to(tl.float32)
        d_normed = tl.load(d_normed_ptr + offset, inside, 0.0).to(tl.float32)
        d_total = 0.0 if d_total_ptr is None else tl.load(d_total_ptr + offset, inside, 0.0).to(tl.float32)
        standard, inverse_deviation = _standardise(total, inside, eps, CHANNELS)
        d_weight += d_normed * standard
        d_bias += d_normed
        d_standard = d_normed * weight
        along_mean = tl.sum(d_standard, 1)[:, None] / CHANNELS
        along_standard = tl.sum(d_standard * standard, 1)[:, None] / CHANNELS
        d_total += (d_standard - along_mean - standard * along_standard) * inverse_deviation
        tl.store(dx_ptr + offset, d_total, inside)
        if d_residual_ptr is not None:
            tl.store(d_residual_ptr + offset, d_total, inside)
        first += tl.num_programs(0) * BLOCK_ROWS
    # partial is [programs, 2, stacks, channels]
    partial_ptr += (tl.program_id(0) * 2 * tl.num_programs(1) + stack) * CHANNELS + channel
    tl.store(partial_ptr, tl.sum(d_weight, 0)[None, :], channel < CHANNELS)
    tl.store(partial_ptr + tl.num_programs(1) * CHANNELS, tl.sum(d_bias, 0)[None, :], channel < CHANNELS)


def _settings(channels: int) -> dict[str, Any]:
    width = power_of_two(channels)
    return {
        "CHANNELS": channels,
        "BLOCK_ROWS": max(TILE // width, 1),
        "BLOCK_CHANNELS": width,
        "num_warps": 4 * max(width // TILE, 1),
    }


@replayed
def forward(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    channels = x.shape[-1]
    stacks, rows = weight.numel() // channels, x.numel() // weight.numel()
    settings = _settings(channels)
    normed, total = x.new_empty(x.shape), residual.new_empty(x.shape)
    inputs = (x.contiguous(), residual.contiguous(), weight.contiguous(), bias.contiguous())
    grid = (ceil_div(rows, settings["BLOCK_ROWS"]), stacks)
    launch(add_layer_norm_forward, grid, *inputs, normed, total, rows, eps, **settings)
    return normed, total


@replayed
def backward(
    d_normed: Tensor, d_total: Tensor | None, total: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of x; the same in the residual's dtype, if that differs; and the weight's and bias's, stacked."""
    channels = total.shape[-1]
    stacks, rows = weight.numel() // channels, total.numel() // weight.numel()
    settings = _settings(channels)
    programs = min(ceil_div(rows, settings["BLOCK_ROWS"]), ceil_div(4 * gpu(total).multiprocessors, stacks))
    apart = total.dtype != d_normed.dtype
    dx, d_residual = d_normed.new_empty(total.shape), total.new_empty(total.shape if apart else 0)
    partial = scratch(total.new_empty((programs, 2, *weight.shape), dtype=torch.float32))
    inputs = contiguous(d_total, total, weight)
    outputs = (dx, d_residual if apart else None, partial)
    launch(add_layer_norm_backward, (programs, stacks), d_normed.contiguous(), *inputs, *outputs, rows, eps, **settings)
    return dx, d_residual, sum_shares(partial)
