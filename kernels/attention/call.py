"""The host's side of one call: its tensors as kernel operands, its `Job` and its launch settings."""

import math
from functools import cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fastfusion.kernels.attention import settings
from fastfusion.kernels.attention.tiles import Job
from fastfusion.kernels.common.rope import rope_table
from fastfusion.kernels.runtime.launch import dot_precision, gpu, power_of_two

Operand = tuple[Tensor, int, int, int, int]


@cache
def _axes(layout: str) -> tuple[int, int, int]:
    """Where the group (-1 for nowhere), the head and the token are."""
    return layout.find("g"), layout.index("h"), layout.index("t")


@cache
def _constants(head_size: int, width: int, *flags: bool | str) -> tuple[Any, ...]:
    """The end of a `Job`."""
    return tuple(map(tl.constexpr, (head_size, width, math.gcd(head_size, 8), *flags)))


class Call:
    """`mask` has the axes of the layout, less the head. With a group axis it also marks absent queries."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        mask: Tensor | None,
        betas: Tensor | None,
        layout: str,
        beta: float,
        rope_base: float | None,
        scale: float,
        causal: bool,
    ) -> None:
        self.layout = layout
        self._axes = group, head, token = _axes(layout)
        shape = q.shape
        queries, keys, heads, head_size = shape[token], k.shape[token], shape[head], shape[-1]
        members = heads if group < 0 else heads * shape[group]
        self.batch, self.sequences = shape[0], shape[0] * members

        width, float32 = max(power_of_two(head_size), 16), q.dtype == torch.float32
        precision = dot_precision(q)
        options = ("causal" * causal, "masked" * (mask is not None), "RoPE" * (rope_base is not None))
        variant = (heads, head_size, layout, q.dtype, precision, *options, "betas" * (betas is not None))
        self.plan = settings.plan(queries, keys, width, float32, gpu(q), *filter(None, variant))
        table = None
        if rope_base is not None:
            # The table outweighs a short sequence, and float16 has three bits more than bfloat16 needs.
            dtype = torch.float16 if q.dtype == torch.bfloat16 else torch.float32
            table = rope_table(max(queries, keys), head_size, rope_base, q.device, dtype)
        if mask is not None and table is not None:
            # Triton 3.6 takes an 8-bit load behind a turned tile for 4-bit data, and then gets products over 16
            # channels or tokens wrong.
            mask = mask.int()
        if mask is None:
            mask_strides = (0, 0, 0)
        elif group < 0:
            mask_strides = (mask.stride(0), 0, mask.stride(1))
        else:
            mask_strides = (mask.stride(0), mask.stride(group), mask.stride(token))
        if precision == "ieee" and self.plan.kind == "streamed":
            precision = "tf32x3"  # float32's accuracy from three tensor-core products, six times as fast
        constants = _constants(head_size, width, causal, group >= 0, precision, table is not None and not float32)
        betas = None if betas is None else betas.contiguous()
        self.job = Job(table, mask, betas, *mask_strides, beta, scale, members, heads, queries, keys, *constants)

    def operand(self, x: Tensor) -> Operand:
        """x with its strides. Only a tensor whose channels are apart, or whose rows are misaligned, is copied."""
        strides = x.stride()
        if strides[-1] != 1 or math.gcd(*strides[:-1]) % self.job.ALIGN.value:
            x = x.contiguous()
            strides = x.stride()
        group, head, token = self._axes
        return x, strides[0], 0 if group < 0 else strides[group], strides[head], strides[token]
