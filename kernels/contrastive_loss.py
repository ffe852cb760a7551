"""The contrastive loss. The data are tiny, so the gain is one launch each way in place of a dozen."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfusion.kernels.common.dense import contiguous
from fastfusion.kernels.runtime.launch import ceil_div, launch
from fastfusion.kernels.runtime.replay import replayed
from fastfusion.reference.contrastive_loss import KNEE as _KNEE

KNEE = tl.constexpr(_KNEE)
BLOCK = tl.constexpr(4096)


@triton.jit
def _load(similarity: tl.tensor, valid: tl.tensor, count: tl.tensor) -> tl.tuple:
    """(offsets, which of them count, s, s raised to the knee). A pair that does not count reads as 1, at no cost."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    counts = at < count
    if valid is not None:
        counts = tl.load(valid + at, counts, False)
    s = tl.load(similarity + at, counts, 1.0).to(tl.float32)
    return at, counts, s, tl.where(s < KNEE, KNEE, s)


@triton.jit(do_not_specialize=["count"])
def contrastive_forward(
    similarity: tl.tensor, valid: tl.tensor, sums: tl.tensor, count: tl.tensor, share: tl.tensor
) -> None:
    _, _, s, above = _load(similarity, valid, count)
    tl.store(sums + tl.program_id(0), tl.sum((above - s) / KNEE - tl.log(above)) * share)


@triton.jit(do_not_specialize=["count"])
def contrastive_backward(
    similarity: tl.tensor,
    valid: tl.tensor,
    dloss: tl.tensor,
    dsimilarity: tl.tensor,
    count: tl.tensor,
    share: tl.tensor,
) -> None:
    at, counts, _, above = _load(similarity, valid, count)
    tl.store(dsimilarity + at, tl.where(counts, -tl.load(dloss) * share / above, 0.0), at < count)


@replayed
def forward(similarity: Tensor, valid: Tensor | None) -> Tensor:
    count = similarity.numel()
    if count == 0:
        return similarity.new_zeros((), dtype=torch.float32)
    programs = ceil_div(count, BLOCK.value)
    sums = similarity.new_empty(() if programs == 1 else (programs,), dtype=torch.float32)
    tensors = (*contiguous(valid), sums)
    launch(contrastive_forward, (programs,), similarity.contiguous(), *tensors, count, 1 / len(similarity), num_warps=8)
    return sums if programs == 1 else sums.sum()


@replayed
def backward(similarity: Tensor, valid: Tensor | None, dloss: Tensor) -> Tensor:
    count, share = similarity.numel(), 1 / max(similarity.shape[0], 1)
    dsimilarity = similarity.new_empty(similarity.shape)
    grid, tensors = (ceil_div(count, BLOCK.value),), (*contiguous(valid), dloss, dsimilarity)
    launch(contrastive_backward, grid, similarity.contiguous(), *tensors, count, share, num_warps=8)
    return dsimilarity
