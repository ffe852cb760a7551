"""PyTorch's attention function, on our kernels where they are faster."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import functional

from fastfusion import reference
from fastfusion.kernels.attention.layout import Arguments
from fastfusion.ops._attention import attention, check_dropout, check_pairwise, hidden_in, in_groups, limit, scale_for
from fastfusion.ops._checks import autocast, check_like, check_number, check_tensor
from fastfusion.ops._dispatch import Replacement
from fastfusion.ops._versus_torch import wins, wins_packed
from fastfusion.ops.cpu import attention as native
from fastfusion.reference.dropout import draw_kept


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, which it calls wherever our kernels would not be faster.

    Args:
        query: [...,L,E], with any strides. The leading axes of the three inputs broadcast.
        key: [...,S,E].
        value: [...,S,Ev].
        attn_mask: broadcasts to [...,L,S]. A bool one is True to attend. Any other is added to the scores, and gets a
            gradient.
        dropout_p: the share of the weights to drop. Pass 0 when not training.
        is_causal: query i sees keys 0 to i. It excludes `attn_mask`.
        scale: 1/√E by default.
        enable_gqa: each head of key and value, on the third axis from the end, serves several neighbours in query.

    Returns:
        [...,L,Ev]. A query that sees no key gives zeros.
    """
    if torch._C._is_any_autocast_enabled():
        query, key, value, attn_mask = autocast(query), autocast(key), autocast(value), _autocast_mask(attn_mask)
    return _apart(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def scaled_dot_product_attention_packed(
    qkv: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """Self-attention from one projection qkv [...,L,3,H,E] to [...,L,H,E]. The mask broadcasts to [...,H,L,L].

    The kernels read qkv in place and write its gradient as one tensor, which spares the copy that autograd makes for
    slices.
    """
    return _packed(autocast(qkv), _autocast_mask(attn_mask), dropout_p, is_causal, scale=scale)


def _autocast_mask(mask: Tensor | None) -> Tensor | None:
    """A subclass, such as `torch.nn.attention.bias.CausalBias`, may have no values to cast."""
    return autocast(mask) if mask is not None and type(mask) in (Tensor, torch.nn.Parameter) else mask


def _leading(*shapes: Sequence[int]) -> Sequence[int]:
    """As `torch.broadcast_shapes`, which takes ten microseconds even for equal shapes."""
    return shapes[0] if all(shape == shapes[0] for shape in shapes) else torch.broadcast_shapes(*shapes)


def _check(
    query: Tensor, key: Tensor, value: Tensor, *options: Any, scale: float | None, enable_gqa: bool
) -> str | None:
    _check_switch("enable_gqa", enable_gqa)
    last = ("H", "L") if enable_gqa else ("L",)
    check_tensor("query", query, _any_leading(query, *last, "E"))
    check_like("key", key, _any_leading(key, *last[:-1], "S", query.shape[-1]), query)
    check_like("value", value, _any_leading(value, *last[:-1], key.shape[-2], "Ev"), query)
    shapes = [x.shape[:-2] for x in (query, key, value)]
    if enable_gqa:
        for name, shape in zip(("key", "value"), shapes[1:], strict=True):
            if not shape[-1] or query.shape[-3] % shape[-1]:
                raise ValueError(f"{name} must have a number of heads that divides query's, not {shape[-1]}")
        shapes = [torch.Size((*shape[:-1], query.shape[-3])) for shape in shapes]
    try:
        leading, of_output = _leading(*shapes[:2]), _leading(*shapes)
    except RuntimeError:
        raise ValueError(f"the leading axes of query, key and value must broadcast, not be {shapes}") from None
    _check_options(query, (*leading, query.shape[-2], key.shape[-2]), *options, scale=scale)
    if of_output != leading or (enable_gqa and not query.shape[-3] >= key.shape[-3] == value.shape[-3]):
        return "the kernels need the same sequences in value as in key"
    if 0 in (*key.shape[-2:], value.shape[-1]):
        return "the kernels need at least one key and one channel"
    return limit(query) or limit(value)


def _check_packed(qkv: Tensor, *options: Any, scale: float | None) -> str | None:
    check_tensor("qkv", qkv, _any_leading(qkv, "L", 3, "H", "E"))
    *leading, length, _, heads, size = qkv.shape
    _check_options(qkv, (*leading, heads, length, length), *options, scale=scale)
    return limit(qkv) if length and size else "the kernels need at least one key and one channel"


def _any_leading(x: Tensor, *last: int | str) -> tuple[int | str, ...]:
    return ("...",) * (getattr(x, "ndim", 0) - len(last)) + last


def _check_switch(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, not {type(value).__name__}")


def _check_options(
    query: Tensor, scores: Sequence[int], mask: Tensor | None, dropout_p: float, is_causal: bool, *, scale: float | None
) -> None:
    check_dropout(dropout_p)
    _check_switch("is_causal", is_causal)
    if scale is not None:
        check_number("scale", scale)
    if mask is not None:
        if is_causal:
            raise ValueError("attn_mask must be None with is_causal")
        check_pairwise("attn_mask", mask, scores, query, (torch.bool, query.dtype, torch.float32))


def _merged(mask: Tensor | None, leading: Sequence[int], kept: int) -> Tensor | None:
    """For scores whose `leading` axes become one, in front of `kept` others."""
    if mask is None or mask.ndim <= kept:
        return mask
    if any(size != 1 for size in mask.shape[:-kept]):
        mask = mask.expand(*leading, *mask.shape[-kept:])
    return mask.flatten(0, -kept - 1)


def _bias(mask: Tensor | None, query: Tensor) -> Tensor | None:
    if mask is None:
        return None
    return hidden_in(query.new_zeros(()), mask) if mask.dtype == torch.bool else mask


def _is_usual(scale: float) -> bool:
    """The Triton kernels find a row's largest score before they scale it, and divide a bias by the scale."""
    return 1e-6 <= scale <= 1e6


def _run(
    kernels: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """Brings the tensors to two or three leading axes, with views wherever there are no more."""
    q, k, v = query, key, value
    bias, scale = _bias(attn_mask, q), scale_for(q, scale)
    if not _is_usual(scale):
        q, scale = q * scale, 1.0
    if grouped := enable_gqa and k.shape[-3] != q.shape[-3]:
        q, k, v, bias = in_groups(q, k, v, bias)
    leading = _leading(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    noise = draw_kept((*leading, q.shape[-2], k.shape[-2]), dropout_p, q.device) if dropout_p else None
    q, k, v = (x if x.shape[:-2] == leading else x.expand(*leading, -1, -1) for x in (q, k, v))
    if len(leading) > 3:
        q, k, v, bias = q.flatten(0, -5), k.flatten(0, -5), v.flatten(0, -5), _merged(bias, leading[:-2], 4)
    while q.ndim < 4:
        q, k, v, bias = q.unsqueeze(-3), k.unsqueeze(-3), v.unsqueeze(-3), None if bias is None else bias.unsqueeze(-3)
    layout = "bht" if q.ndim == 4 else "bght"
    options: dict[str, Any] = {"layout": layout, "scale": scale, "causal": is_causal, "dropout_p": float(dropout_p)}
    out = kernels(*Arguments(q, k, v, bias=bias, noise=noise, **options))
    out = out if q.ndim == len(leading) + 2 else out.view(*leading, *out.shape[-2:])
    return out.flatten(-4, -3) if grouped else out


def _run_packed(
    kernels: Callable[..., Tensor],
    qkv: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
) -> Tensor:
    *leading, length, _, heads, _ = qkv.shape
    scale = scale_for(qkv, scale)
    if not _is_usual(scale) or len(leading) not in (1, 2):
        q, k, v = qkv.transpose(-4, -2).unbind(-3)
        return _run(kernels, q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=False).transpose(-3, -2)
    noise = draw_kept((*leading, heads, length, length), dropout_p, qkv.device) if dropout_p else None
    layout = "bth" if len(leading) == 1 else "bgth"
    options: dict[str, Any] = {"layout": layout, "scale": scale, "causal": is_causal, "dropout_p": float(dropout_p)}
    return kernels(*Arguments(qkv, bias=_bias(attn_mask, qkv), noise=noise, **options))


def _torchs_packed(
    qkv: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool, *, scale: float | None
) -> Tensor:
    """PyTorch's fast kernels need exactly one batch axis."""
    if not isinstance(qkv, Proxy) and (not isinstance(qkv, Tensor) or qkv.ndim != 5 or qkv.shape[2] != 3):
        _check_packed(qkv, mask, dropout_p, is_causal, scale=scale)
        if len(batch := qkv.shape[:-4]) > 1:
            out = _torchs_packed(qkv.flatten(0, -5), _merged(mask, batch, 3), dropout_p, is_causal, scale=scale)
            return out.unflatten(0, batch)
    apart = qkv.transpose(-4, -2).unbind(-3)
    out = functional.scaled_dot_product_attention(apart[0], apart[1], apart[2], mask, dropout_p, is_causal, scale=scale)
    return out.transpose(-3, -2)


_apart = Replacement(
    "scaled_dot_product_attention",
    _check,
    reference.scaled_dot_product_attention,
    fused=partial(_run, attention),
    cpu=partial(_run, native.attention),
    original=functional.scaled_dot_product_attention,
    wins=wins,
)
_packed = Replacement(
    "scaled_dot_product_attention_packed",
    _check_packed,
    reference.scaled_dot_product_attention_packed,
    fused=partial(_run_packed, attention),
    cpu=partial(_run_packed, native.attention),
    original=_torchs_packed,
    wins=wins_packed,
)
