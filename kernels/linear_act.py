"""Stacked linear layers with bias and GELU as the epilogue.

With few rows a training step is bound by its number of launches. So these kernels read float32 weights and round
them on load, write float32 weight gradients, and give all three gradients in one launch. With many rows the products
dominate: the weights are cast once, and every product but a 16-bit one that ends in GELU goes to cuBLAS.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfusion.kernels.common.column_sums import scale_and_sum
from fastfusion.kernels.runtime.launch import ceil_div, dot_precision, gpu, launch
from fastfusion.kernels.runtime.replay import replayed

FEW_ROWS = 1024  # over the whole stack
# From this many inputs, float32's small tiles reread more bytes than a separate pass for GELU moves.
DEEP_FLOAT32 = 128
GELU_BLOCK = 1024


class Tiles(NamedTuple):
    """A product's tile is `rows` × `columns`, and its loop takes `depth` terms at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# Small tiles spread a small product over the whole GPU, and deep ones keep its loads in flight together.
FORWARD_ONE_TILE = Tiles(16, 16, 256, 4, 4)
FORWARD_FEW = Tiles(64, 32, 128, 4, 3)
FORWARD_MANY = Tiles(128, 128, 64, 8, 3)
BACKWARD_FEW = Tiles(64, 32, 64, 4, 4)
BACKWARD_WEIGHT_COLUMNS = 64
FULL_PRECISION = Tiles(32, 32, 32, 4, 3)  # float32 runs without tensor cores


@triton.jit
def _load(ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """A tile of a row-major matrix, with zeros outside it."""
    inside = (row[:, None] < rows) & (column[None, :] < COLUMNS)
    return tl.load(ptr + row[:, None].to(tl.int64) * COLUMNS + column[None, :], inside, 0.0)


@triton.jit
def _store(
    ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr, tile: tl.tensor
) -> None:
    inside = (row[:, None] < rows) & (column[None, :] < COLUMNS)
    tl.store(ptr + row[:, None].to(tl.int64) * COLUMNS + column[None, :], tile, inside)


@triton.jit
def _tile(
    index: tl.tensor, COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows and columns of a matrix's tile number `index`."""
    across: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    row = (index // across) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    return row, (index % across) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)


@triton.jit
def _gelu(y: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """GELU and its derivative from one exponential; erf would cost as much as the product.

    The normal distribution function is Abramowitz and Stegun's formula 26.2.17, whose error is below 7.5e-8.
    """
    density = tl.exp(-0.5 * y * y) * 0.3989422804014327
    t = 1 / (1 + 0.2316419 * tl.abs(y))
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    below = tl.where(y < 0, tail, 1 - tail)
    return y * below, below + y * density


@triton.jit(do_not_specialize=["rows"])
def linear_act_forward(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    rows: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    GELU: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """With `slope_ptr`, keeps GELU's derivative there, so that the backward pass only multiplies."""
    stack = tl.program_id(1).to(tl.int64)
    x_ptr += stack * rows * IN
    weight_ptr += stack * OUT * IN
    row, output = _tile(tl.program_id(0), OUT, BLOCK_ROWS, BLOCK_COLUMNS)
    bias = tl.load(bias_ptr + stack * OUT + output, output < OUT).to(tl.float32)
    y = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for first in range(0, IN, BLOCK_DEPTH):
        term = first + tl.arange(0, BLOCK_DEPTH)
        x = _load(x_ptr, row, rows, term, IN)
        weight = _load(weight_ptr, output, OUT, term, IN).to(x.dtype)
        y = tl.dot(x, tl.trans(weight), y, input_precision=PRECISION)
    y += bias[None, :]
    if GELU:
        y, slope = _gelu(y)
        if slope_ptr is not None:
            _store(slope_ptr + stack * rows * OUT, row, rows, output, OUT, slope)
    _store(y_ptr + stack * rows * OUT, row, rows, output, OUT, y)


@triton.jit(do_not_specialize=["rows"])
def gelu_in_place(
    y_ptr: tl.tensor, slope_ptr: tl.tensor, rows: tl.tensor, OUT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    offset = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offset < rows.to(tl.int64) * OUT
    y, slope = _gelu(tl.load(y_ptr + offset, inside, 0.0))
    tl.store(y_ptr + offset, y, inside)
    if slope_ptr is not None:
        tl.store(slope_ptr + offset, slope, inside)


@triton.jit
def _incoming(
    dy_ptr: tl.tensor, slope_ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, output: tl.tensor, OUT: tl.constexpr
) -> tl.tensor:
    """A tile of the gradient in front of the activation."""
    dy = _load(dy_ptr, row, rows, output, OUT)
    if slope_ptr is not None:
        dy *= _load(slope_ptr, row, rows, output, OUT)
    return dy


@triton.jit(do_not_specialize=["rows", "input_tiles", "bias_tiles"])
def linear_act_backward(
    dy_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    d_weight_ptr: tl.tensor,
    d_bias_ptr: tl.tensor,
    rows: tl.tensor,
    input_tiles: tl.tensor,
    bias_tiles: tl.tensor,
    STACKS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    BLOCK_WEIGHT: tl.constexpr,
) -> None:
    """Each program makes one tile of one gradient. Those of dx have the longest loop, so they start first."""
    index, stack = tl.program_id(0) // STACKS, (tl.program_id(0) % STACKS).to(tl.int64)
    dy_ptr += stack * rows * OUT
    if slope_ptr is not None:
        slope_ptr += stack * rows * OUT
    if index < input_tiles:
        row, column = _tile(index, IN, BLOCK_ROWS, BLOCK_COLUMNS)
        dx = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for first in range(0, OUT, BLOCK_DEPTH):
            term = first + tl.arange(0, BLOCK_DEPTH)
            dy = _incoming(dy_ptr, slope_ptr, row, rows, term, OUT)
            weight = _load(weight_ptr + stack * OUT * IN, term, OUT, column, IN).to(dy.dtype)
            dx = tl.dot(dy, weight, dx, input_precision=PRECISION)
        _store(dx_ptr + stack * rows * IN, row, rows, column, IN, dx)
    elif index < input_tiles + bias_tiles:
        output = (index - input_tiles) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        d_bias = tl.zeros((BLOCK_DEPTH, BLOCK_COLUMNS), tl.float32)
        for first in range(0, rows, BLOCK_DEPTH):
            d_bias += _incoming(dy_ptr, slope_ptr, first + tl.arange(0, BLOCK_DEPTH), rows, output, OUT)
        tl.store(d_bias_ptr + stack * OUT + output, tl.sum(d_bias, 0), output < OUT)
    else:
        weight_row, weight_column = _tile(index - input_tiles - bias_tiles, IN, BLOCK_WEIGHT, BLOCK_WEIGHT)
        d_weight = tl.zeros((BLOCK_WEIGHT, BLOCK_WEIGHT), tl.float32)
        for first in range(0, rows, BLOCK_DEPTH):
            term = first + tl.arange(0, BLOCK_DEPTH)
            dy_rows = _incoming(dy_ptr, slope_ptr, term, rows, weight_row, OUT)
            x = _load(x_ptr + stack * rows * IN, term, rows, weight_column, IN)
            d_weight = tl.dot(tl.trans(dy_rows), x, d_weight, input_precision=PRECISION)
        _store(d_weight_ptr + stack * OUT * IN, weight_row, OUT, weight_column, IN, d_weight)


def _sizes(x: Tensor, weight: Tensor) -> tuple[int, int, int, int]:
    """Stacks, rows in each, inputs and outputs."""
    stacks = math.prod(weight.shape[:-2])
    outputs, inputs = weight.shape[-2:]
    return stacks, x.numel() // (stacks * inputs), inputs, outputs


def _settings(x: Tensor, tiles: Tiles) -> dict[str, Any]:
    return {
        "PRECISION": dot_precision(x),
        "BLOCK_ROWS": tiles.rows,
        "BLOCK_COLUMNS": tiles.columns,
        "BLOCK_DEPTH": tiles.depth,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages if gpu(x).capability == 90 else min(tiles.stages, 3),
    }


def _results(x: Tensor, outputs: int, for_slope: bool) -> tuple[Tensor, Tensor]:
    y = x.new_empty((*x.shape[:-1], outputs))
    return y, x.new_empty(y.shape if for_slope else 0)


def forward(x: Tensor, weight: Tensor, bias: Tensor, gelu: bool, for_slope: bool) -> tuple[Tensor, Tensor]:
    """The output, and GELU's slope at each of its elements (empty unless it is asked for)."""
    stacks, rows, inputs, outputs = _sizes(x, weight)
    if stacks * rows <= FEW_ROWS:
        return _forward_in_one_launch(x, weight, bias, gelu, for_slope)
    if gelu and (x.dtype != torch.float32 or inputs < DEEP_FLOAT32):
        return _forward_in_one_launch(x, weight.to(x.dtype), bias, gelu, for_slope)
    y, slope = _results(x, outputs, for_slope)
    _forward_in_cublas(x, weight, bias, y)
    if gelu:
        grid = (ceil_div(y.numel(), GELU_BLOCK),)
        launch(gelu_in_place, grid, y, slope if for_slope else None, stacks * rows, outputs, GELU_BLOCK)
    return y, slope


@replayed
def _forward_in_one_launch(
    x: Tensor, weight: Tensor, bias: Tensor, gelu: bool, for_slope: bool
) -> tuple[Tensor, Tensor]:
    stacks, rows, inputs, outputs = _sizes(x, weight)
    y, slope = _results(x, outputs, for_slope)
    if x.dtype == torch.float32:
        tiles = FULL_PRECISION
    elif stacks * rows > FEW_ROWS:
        tiles = FORWARD_MANY
    else:
        tiles = FORWARD_ONE_TILE if rows <= FORWARD_ONE_TILE.rows else FORWARD_FEW
    grid = (ceil_div(rows, tiles.rows) * ceil_div(outputs, tiles.columns), stacks)
    tensors = (x.contiguous(), weight.contiguous(), bias.contiguous(), y, slope if for_slope else None)
    launch(linear_act_forward, grid, *tensors, rows, inputs, outputs, gelu, **_settings(x, tiles))
    return y, slope


def backward(
    dy: Tensor, slope: Tensor | None, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the weight and (in float32) the bias. Those not asked for are empty."""
    run = _backward_in_cublas if x.numel() > FEW_ROWS * x.shape[-1] else _backward_in_one_launch
    slope = None if slope is None else slope.contiguous()
    return run(dy.contiguous(), slope, x.contiguous(), weight.contiguous(), for_x, for_weight)


@replayed
def _backward_in_one_launch(
    dy: Tensor, slope: Tensor | None, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    stacks, rows, inputs, outputs = _sizes(x, weight)
    dx = x.new_empty(x.shape if for_x else 0)
    d_weight = weight.new_empty(weight.shape if for_weight else 0)
    d_bias = weight.new_empty(weight.shape[:-1], dtype=torch.float32)
    tiles = FULL_PRECISION if x.dtype == torch.float32 else BACKWARD_FEW
    side = tiles.columns if x.dtype == torch.float32 else BACKWARD_WEIGHT_COLUMNS
    input_tiles = for_x * ceil_div(rows, tiles.rows) * ceil_div(inputs, tiles.columns)
    bias_tiles = ceil_div(outputs, tiles.columns)
    weight_tiles = for_weight * ceil_div(outputs, side) * ceil_div(inputs, side)
    grid = (stacks * (input_tiles + bias_tiles + weight_tiles),)
    tensors = (dy, slope, x, weight, dx, d_weight, d_bias)
    sizes = (rows, input_tiles, bias_tiles, stacks, inputs, outputs)
    launch(linear_act_backward, grid, *tensors, *sizes, BLOCK_WEIGHT=side, **_settings(x, tiles))
    return dx, d_weight, d_bias


def _forward_in_cublas(x: Tensor, weight: Tensor, bias: Tensor, y: Tensor) -> None:
    """Layer by layer, because only the plain product has a bias in its epilogue."""
    stacks, rows, inputs, outputs = _sizes(x, weight)
    weight, bias = weight.to(x.dtype).reshape(stacks, outputs, inputs), bias.to(x.dtype).reshape(stacks, outputs)
    for stack, (rows_in, rows_out) in enumerate(
        zip(x.reshape(stacks, rows, inputs), y.view(stacks, rows, outputs), strict=True)
    ):
        torch.addmm(bias[stack], rows_in, weight[stack].T, out=rows_out)


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    """A batched product in float32. Only cuBLAS writes a wider type than it reads."""
    widens = a.is_cuda and a.dtype != torch.float32
    return torch.bmm(a, b, out_dtype=torch.float32) if widens else torch.bmm(a.float(), b.float())


def _backward_in_cublas(
    dy: Tensor, slope: Tensor | None, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    stacks, rows, inputs, outputs = _sizes(x, weight)
    dy, d_bias = scale_and_sum(dy.view(stacks, rows, outputs), slope)
    dx, d_weight = x.new_empty(x.shape if for_x else 0), weight.new_empty(0)
    if for_x:
        torch.bmm(dy, weight.to(x.dtype).view(stacks, outputs, inputs), out=dx.view(stacks, rows, inputs))
    if for_weight:
        d_weight = _wide_product(dy.mT, x.view(stacks, rows, inputs)).view(weight.shape).to(weight.dtype)
    return dx, d_weight, d_bias.view(weight.shape[:-1])
