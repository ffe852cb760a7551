"""Adds up the gradients of a tensor's consumers in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfusion.kernels.common.dense import dense
from fastfusion.kernels.runtime.launch import ceil_div, launch
from fastfusion.shapes import empty_like_dense

_TILE = 2048


@triton.jit(do_not_specialize=["B"])
def sum_terms(total: tl.tensor, terms: tl.tuple, B: tl.tensor, sample_size: tl.tensor, TILE: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = offsets < B.to(tl.int64) * sample_size
    values = tl.zeros((TILE,), tl.float32)
    for index in tl.static_range(len(terms)):
        values += tl.load(terms[index] + offsets, inside).to(tl.float32)
    tl.store(total + offsets, values, inside)


def add_up(terms: list[Tensor]) -> Tensor:
    total = empty_like_dense(terms[0])
    sizes = (len(total), torch.Size(total.shape[1:]).numel(), _TILE)
    launch(sum_terms, (ceil_div(total.numel(), _TILE),), total, tuple(dense(term, total) for term in terms), *sizes)
    return total
