"""The host's side of one call: its tensors as kernel operands, its `Job` and its launch settings."""

import math
from functools import cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fastfusion.kernels.attention import settings
from fastfusion.kernels.attention.layout import Arguments, scores_shape
from fastfusion.kernels.attention.tiles import Job
from fastfusion.kernels.common.rope import rope_table
from fastfusion.kernels.runtime.launch import dot_precision, gpu, power_of_two
from fastfusion.reference import dropout

Operand = tuple[Tensor, int, int, int, int, Any]


@cache
def _axes(layout: str) -> tuple[int, int, int]:
    """Where the group (-1 for nowhere), the head and the token are."""
    return layout.find("g"), layout.index("h"), layout.index("t")


@cache
def _constants(head_size: int, width: int, align: int, *flags: bool | str) -> tuple[Any, ...]:
    """Those of a `Job`."""
    return tuple(map(tl.constexpr, (head_size, width, align, *flags)))


def _rope(q: Tensor, queries: int, keys: int, given: Arguments) -> tuple[Tensor | None, dict[str, Any]]:
    """The table, and where the queries and the samples begin in it."""
    if (turns := given.turns) is not None:
        return turns.contiguous(), {"table_query": keys, "table_batch": keys + queries if len(turns) > 1 else None}
    if given.rope_base is None:
        return None, {}
    # The table outweighs a short sequence, and float16 has three bits more than bfloat16 needs.
    dtype = torch.float16 if q.dtype == torch.bfloat16 else torch.float32
    table = rope_table(max(queries + given.shift, keys), q.shape[-1], given.rope_base, q.device, dtype)
    return table, {"table_query": given.shift or None}


def _pairwise(q: Tensor, k: Tensor, given: Arguments) -> dict[str, Any]:
    """The fields of a `Job` for the bias and dropout."""
    fields: dict[str, Any] = {}
    if given.bias is not None:
        batch, *group, head, query, key = given.bias.expand(scores_shape(q, k, given.layout)).stride()
        fields.update(bias=given.bias, bias_batch=batch, bias_group=sum(group), bias_head=head)
        fields.update(bias_query=query, bias_key=key)
    if given.noise is not None:
        threshold, gain = round(given.dropout_p * dropout.STEPS), dropout.gain(given.dropout_p)
        fields.update(noise=given.noise.contiguous(), threshold=threshold, gain=gain)
    return fields


class Call:
    """q, k and v are those of `given`, unpacked."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, given: Arguments) -> None:
        self.layout = layout = given.layout
        self._axes = group, head, token = _axes(layout)
        shape, mask, betas, self.value_size = q.shape, given.mask, given.betas, v.shape[-1]
        queries, keys, heads, head_size = shape[token], k.shape[token], shape[head], shape[-1]
        members = heads if group < 0 else heads * shape[group]
        self.batch, self.sequences = shape[0], shape[0] * members

        width, float32 = max(power_of_two(max(head_size, self.value_size)), 16), q.dtype == torch.float32
        precision = dot_precision(q)
        (table, fields), (earliest, latest) = _rope(q, queries, keys, given), given.band(queries, keys)
        fields.update(_pairwise(q, k, given), earliest=earliest, latest=latest or None)
        options = {
            "causal": given.causal,
            "masked": mask is not None,
            "RoPE": table is not None,
            "betas": betas is not None,
            "halves": given.halves,
            "window": given.window is not None,
            "dropout": given.noise is not None,
            settings.PAIRWISE: given.bias is not None or (given.noise is not None and given.noise.dtype == torch.bool),
            f"values of {self.value_size}": self.value_size != head_size,
        }
        variant = (heads, head_size, layout, q.dtype, precision, *filter(options.get, options))
        self.plan = settings.plan(queries, keys, width, float32, gpu(q), *variant)
        if mask is not None and table is not None:
            # Triton 3.6 takes an 8-bit load behind a turned tile for 4-bit data, and then gets products over 16
            # channels or tokens wrong.
            mask = mask.int()
        strides = {} if mask is None else dict(zip(layout.replace("h", ""), mask.stride(), strict=True))
        if precision == "ieee" and self.plan.kind == "streamed":
            precision = "tf32x3"  # float32's accuracy from three tensor-core products, six times as fast
        sizes = head_size, width, math.gcd(head_size, self.value_size, 8)
        flags = latest is not None, given.masks_queries, precision, table is not None and not float32
        self.job = Job._make(
            (
                table,
                mask,
                None if betas is None else betas.contiguous(),
                *(strides.get(axis, 0) for axis in "bgt"),
                given.beta,
                given.scale,
                members,
                heads,
                queries,
                keys,
                *_constants(*sizes, *flags, given.halves, given.sinks, group >= 0),
                *map(fields.get, Job._field_defaults),
            )
        )

    def operand(self, x: Tensor) -> Operand:
        """x with its strides. Only a tensor whose channels are apart, or whose rows are misaligned, is copied."""
        strides = x.stride()
        if strides[-1] != 1 or math.gcd(*strides[:-1]) % self.job.ALIGN.value:
            x = x.contiguous()
            strides = x.stride()
        group, head, token = self._axes
        channels = tl.constexpr(x.shape[-1])
        return x, strides[0], 0 if group < 0 else strides[group], strides[head], strides[token], channels
