"""Sums over rows in float32 and in a fixed order, for the gradients of per-channel parameters."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfusion.kernels.runtime.launch import ceil_div, gpu, launch


@triton.jit(do_not_specialize=["rows"])
def sum_columns(
    x_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    product_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """The grid is (column tiles, stacks, shares of the rows), and `sums` is [shares, stacks, columns]."""
    stack, share = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    column = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    first = share * BLOCK_ROWS
    while first < rows:
        row = first + tl.arange(0, BLOCK_ROWS)[:, None]
        inside = (row < rows) & (column[None, :] < columns)
        offset = (stack * rows + row) * columns + column[None, :]
        x = tl.load(x_ptr + offset, inside, 0.0).to(tl.float32)
        if factor_ptr is not None:
            x *= tl.load(factor_ptr + offset, inside, 0.0)
            tl.store(product_ptr + offset, x, inside)
        sums += x
        first += tl.num_programs(2) * BLOCK_ROWS
    tl.store(sums_ptr + (share * tl.num_programs(1) + stack) * columns + column, tl.sum(sums, 0), column < columns)


def sum_shares(partial: Tensor) -> Tensor:
    """The sum of a contiguous tensor over its first axis, which has at most a few hundred entries."""
    sums = partial.new_empty(partial.shape[1:], dtype=torch.float32)
    launch(
        sum_columns, (ceil_div(sums.numel(), 32), 1, 1), partial, None, None, sums, len(partial), sums.numel(), 64, 32
    )
    return sums


def scale_and_sum(x: Tensor, factor: Tensor | None) -> tuple[Tensor, Tensor]:
    """x · factor for contiguous [G,rows,C], and its sums over the rows, [G,C], in one pass."""
    stacks, rows, columns = x.shape
    block_rows, block_columns = 32, 128
    tiles = ceil_div(columns, block_columns)
    shares = min(ceil_div(rows, block_rows), ceil_div(8 * gpu(x).multiprocessors, tiles * stacks))
    partial = x.new_empty((shares, stacks, columns), dtype=torch.float32)
    product = None if factor is None else torch.empty_like(x)
    launch(sum_columns, (tiles, stacks, shares), x, factor, product, partial, rows, columns, block_rows, block_columns)
    return x if product is None else product, sum_shares(partial)
