"""MCANet's fusion. The kernels give each token's cosine, and autograd takes their means."""

from typing import Any

import torch
from torch import Tensor

from fastfusion.ops._library import define, differentiable
from fastfusion.ops.cpu._native import in_huge_pages, run, with_whole_rows
from fastfusion.reference.align_modalities import mean_where_paired


def align_modalities(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    fused, cosines = _call(x, mask)
    return fused, cosines[:, 1:].mean(2) if mask is None else mean_where_paired(cosines, mask)


def _buffers(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty((x.shape[0], *x.shape[2:])), x.new_empty(x.shape[:3], dtype=torch.float32)


def _launch_forward(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    in_huge_pages(*(buffers := _buffers(x)))
    run("align_forward", with_whole_rows(x), mask, *buffers)
    return buffers


def _launch_backward(x: Tensor, mask: Tensor | None, dfused: Tensor | None, dcosines: Tensor | None) -> Tensor:
    dfused = x.new_zeros(x.shape[3]).expand_as(x[:, 0]) if dfused is None else with_whole_rows(dfused.to(x.dtype))
    dcosines = x.new_zeros((), dtype=torch.float32).expand(x.shape[:3]) if dcosines is None else dcosines
    in_huge_pages(dx := x.new_empty(x.shape))
    run("align_backward", with_whole_rows(x), mask, dfused, dcosines, dx)
    return dx


_forward = define("cpu_align(Tensor x, Tensor? mask) -> (Tensor, Tensor)", _launch_forward, _buffers)
_backward = define(
    "cpu_align_backward(Tensor x, Tensor? mask, Tensor? dfused, Tensor? dcosines) -> Tensor",
    _launch_backward,
    lambda x, *_: x.new_empty(x.shape),
)
_call = differentiable(
    _forward,
    lambda ctx, inputs, _: ctx.save_for_backward(*inputs),
    lambda ctx, *incoming: (_backward(*ctx.saved_tensors, *incoming),),
)
