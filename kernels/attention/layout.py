"""Where the operators keep their axes, and the buffers that the kernels fill. Needs no Triton.

The kernels see every call as batch × group × head sequences of tokens. A layout names the axes in front of the
channels by those initials: "bht" is [B,H,L,D], and "btgh" is [B,N,T,H,D] attended along N. A packed tensor has one
more axis, for q, k and v, in front of the last two.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from fastfusion.shapes import lse_dtype


class Arguments(NamedTuple):
    """Those of the operators, on a GPU and on a CPU. Scores are [batch, group (if there is one), head, Lq, Lk]."""

    q: Tensor  # packed, if there is no k and v
    k: Tensor | None = None
    v: Tensor | None = None
    betas: Tensor | None = None  # one for each head of each group, in place of `beta`
    bias: Tensor | None = None  # broadcasts to the scores
    mask: Tensor | None = None  # of the tokens that are present, with the layout's axes less the head
    turns: Tensor | None = None  # in place of `rope_base`: [batch or 1, Lk + Lq, D], each pair's cosine and sine
    noise: Tensor | None = None  # for dropout: int32 seeds, or else a dense flag for each score
    layout: str = "bht"
    scale: float = 1.0
    beta: float = 0.0
    sinks: bool = False  # `betas` holds logarithms
    rope_base: float | None = None
    halves: bool = False  # RoPE pairs channel i with i + D/2
    causal: bool = False
    window: int | None = None
    shift: int = 0  # query i stands where key i + shift does; not negative with `rope_base`
    dropout_p: float = 0.0

    @property
    def masks_queries(self) -> bool:
        """Along an axis of a grid, an absent token is no query either."""
        return self.layout in ("bgth", "btgh")

    def band(self, queries: int, keys: int) -> tuple[int | None, int | None]:
        """Query i sees the keys from i plus the first to i plus the second. None is no bound."""
        if self.window is None:
            return None, min(max(self.shift, -queries), keys) if self.causal else None
        earliest, latest = self.shift - self.window + 1, self.shift + (0 if self.causal else self.window - 1)
        return min(max(earliest, -queries), keys), min(max(latest, -queries), keys)


TENSORS = Arguments._fields.index("layout")
SCHEMA = (
    "Tensor q, Tensor? k, Tensor? v, Tensor? betas, Tensor? bias, Tensor? mask, Tensor? turns, Tensor? noise,"
    " str layout, float scale, float beta, bool sinks, float? rope_base, bool halves, bool causal, SymInt? window,"
    " SymInt shift, float dropout_p"
)


def unpack(q: Tensor, k: Tensor | None = None, v: Tensor | None = None) -> tuple[Tensor, ...]:
    """q, k and v; a lone tensor is packed."""
    return q.unbind(-3) if k is None or v is None else (q, k, v)


def _empty(shape: Sequence[int], strides: Sequence[int], layout: str, like: Tensor) -> Tensor:
    """Tokens stay in front of the heads, or of the batch, if `strides` have them there. Merging heads is then free."""
    token = layout.index("t")
    if len(layout) == 3 and 0 < strides[0] < strides[token] and shape[0] > 1:
        place = 0
    elif layout[-1] == "t" and strides[1] < strides[token]:
        place = 1
    else:
        return like.new_empty(shape)
    order = list(range(len(shape)))
    order.insert(place, order.pop(token))
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def empty_like(x: Tensor, layout: str) -> Tensor:
    return _empty(x.shape, x.stride(), layout, x)


def scores_shape(q: Tensor, k: Tensor | None, layout: str) -> list[int]:
    """Without k, q is packed."""
    shape, token = q.shape, layout.index("t")
    groups = [shape[layout.index("g")]] if "g" in layout else []
    heads, keys = (shape[-2], shape[token]) if k is None else (shape[layout.index("h")], k.shape[token])
    return [shape[0], *groups, heads, shape[token], keys]


def output_buffer(arguments: Arguments) -> Tensor:
    q, v, shape = arguments.q, arguments.v, list(arguments.q.shape)
    if v is None:
        del shape[-3]
    else:
        shape[-1] = v.shape[-1]
    return _empty(shape, q.stride(), arguments.layout, q)


def forward_buffers(arguments: Arguments) -> tuple[Tensor, Tensor]:
    """The output, and each row's log-sum-exp in the unit of the scores, as [batch, group·head, token]."""
    batch, *members, queries, _ = scores_shape(q := arguments.q, arguments.k, arguments.layout)
    dtype = lse_dtype(q) if arguments.bias is None else torch.float64  # see `steps.level_of`
    return output_buffer(arguments), q.new_empty((batch, prod(members), queries), dtype=dtype)


def gradient_buffers(arguments: Arguments) -> list[Tensor]:
    """One buffer for each of q, k and v that is there."""
    return [empty_like(x, arguments.layout) for x in arguments[:3] if isinstance(x, Tensor)]
