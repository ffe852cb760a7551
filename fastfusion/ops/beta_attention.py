"""Attention with rotary position encoding and Softmax-β."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from fastfusion import reference
from fastfusion.kernels.attention.layout import Arguments
from fastfusion.ops._attention import attention, check_dropout, check_pairwise, hidden_in, in_groups, limit, scale_for
from fastfusion.ops._checks import autocast, check_beta, check_like, check_scores, check_tensor
from fastfusion.ops._dispatch import Operator
from fastfusion.ops.cpu import attention as native
from fastfusion.reference.beta_attention import first_query
from fastfusion.reference.dropout import draw_seeds
from fastfusion.reference.rope import rope_turns

ROPE = (False, True, "interleaved", "half")
CAUSAL = (False, True, "upper_left", "lower_right")
LARGEST_POSITION = 2**53  # beyond it, float64 cannot tell neighbours apart


def beta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    beta: float | Tensor = 1.0,
    sinks: Tensor | None = None,
    rope: bool | str = True,
    rope_base: float = 10000.0,
    rope_cos: Tensor | None = None,
    rope_sin: Tensor | None = None,
    scale: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool | str = False,
    window: int | None = None,
    q_offset: int | None = None,
    k_offset: int = 0,
    dropout_p: float = 0.0,
) -> Tensor:
    """dropout(Softmax-β(scale · rope(q)·rope(k)ᵀ + bias)) · v, where Softmax-β(s)_j = exp(s_j) / (Σ exp(s) + β).

    Query i is at position `q_offset` + i and key j at `k_offset` + j. RoPE, `causal` and `window` all go by position.

    Args:
        q: [B,H,Lq,D], in float32, float16 or bfloat16, with any strides. The Triton kernels take D up to 128.
        k: [B,Hk,Lk,D], with Lk at least 1. Each of its heads serves H / Hk neighbouring heads of q.
        v: [B,Hk,Lk,Dv].
        beta: a number >= 0, or a tensor [H] of them, which gets a gradient. A negative entry gives NaN.
        sinks: [H], the logarithms of β, in place of `beta`. They get a gradient.
        rope: True or "interleaved" turns channels (2i, 2i+1) of q and k at position m by m·rope_base^(-2i/D), and
            "half" turns channels (i, i + D/2). D must be even.
        rope_base: the base of RoPE's frequencies.
        rope_cos: [P,D/2] or [B,P,D/2], a row for each position, in place of `rope_base`. It gets no gradient.
        rope_sin: the same for the sines.
        scale: positive; 1/√D by default.
        mask: bool, True to attend. With two axes it is [B,Lk], and hidden keys and values may hold anything, NaN
            included. With three or four it broadcasts to [B,H,Lq,Lk].
        bias: added to the scores, and broadcasts to [B,H,Lq,Lk]. It is float32 or has q's dtype, and gets a gradient.
        causal: True or "upper_left" hides the keys at later positions. So does "lower_right", which also puts the
            last query at the last key's position, as decoding with a cache needs.
        window: hides the keys that are this many positions away, or more.
        q_offset: by default `k_offset`, or with "lower_right" `k_offset` + Lk − Lq.
        k_offset: at least 0.
        dropout_p: the share of the weights to drop. Pass 0 when not training.

    Returns:
        [B,H,Lq,Dv]. A query that sees no key gives zeros, with zero gradients.
    """
    return _apart(
        autocast(q),
        autocast(k),
        autocast(v),
        beta=beta,
        sinks=sinks,
        rope=rope,
        rope_base=rope_base,
        rope_cos=rope_cos,
        rope_sin=rope_sin,
        scale=scale,
        mask=mask,
        bias=bias,
        causal=causal,
        window=window,
        q_offset=q_offset,
        k_offset=k_offset,
        dropout_p=dropout_p,
    )


def beta_attention_packed(
    qkv: Tensor,
    *,
    beta: float | Tensor = 1.0,
    sinks: Tensor | None = None,
    rope: bool | str = True,
    rope_base: float = 10000.0,
    rope_cos: Tensor | None = None,
    rope_sin: Tensor | None = None,
    scale: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool | str = False,
    window: int | None = None,
    offset: int = 0,
    dropout_p: float = 0.0,
) -> Tensor:
    """`beta_attention` from one projection qkv [B,L,3,H,D], read in place, to [B,L,H,D].

    Its gradient is written as one tensor, which spares the copy that autograd makes for slices. `offset` is the
    position of the first token.
    """
    return _packed(
        autocast(qkv),
        beta=beta,
        sinks=sinks,
        rope=rope,
        rope_base=rope_base,
        rope_cos=rope_cos,
        rope_sin=rope_sin,
        scale=scale,
        mask=mask,
        bias=bias,
        causal=causal,
        window=window,
        offset=offset,
        dropout_p=dropout_p,
    )


def _check(q: Tensor, k: Tensor, v: Tensor, *, q_offset: int | None, k_offset: int, **options: Any) -> str | None:
    check_tensor("q", q, ("B", "H", "Lq", "D"))
    batch, heads, queries, head_size = q.shape
    check_like("k", k, (batch, "Hk", "Lk", head_size), q)
    _, key_heads, keys, _ = k.shape
    if key_heads != heads and (not 0 < key_heads < heads or heads % key_heads):
        raise ValueError(f"k must have a number of heads that divides q's {heads}, not {key_heads}")
    check_like("v", v, (batch, key_heads, keys, "Dv"), q)
    if keys == 0:
        raise ValueError("k must have at least one token")
    check_position("k_offset", k_offset)
    first = first_query(queries, keys, options["causal"], None, k_offset)
    if q_offset is not None:
        check_position("q_offset", q_offset)
        if options["causal"] == "lower_right" and q_offset != first:
            raise ValueError(f'q_offset is {q_offset}, but "lower_right" makes it {first}; use causal=True instead')
        first = q_offset
    _check_options("q", q, (batch, heads, queries, keys), (first + queries, k_offset + keys), options)
    check_scores("v", v, None)
    return limit(q) or limit(v)


def _check_packed(qkv: Tensor, *, offset: int, **options: Any) -> str | None:
    check_tensor("qkv", qkv, ("B", "L", 3, "H", "D"))
    batch, length, _, heads, _ = qkv.shape
    if length == 0:
        raise ValueError("qkv must have at least one token")
    check_position("offset", offset)
    _check_options("qkv", qkv, (batch, heads, length, length), (offset + length,), options)
    return limit(qkv)


def check_position(name: str, value: int, least: int = 0) -> None:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral | torch.SymInt)):
        raise TypeError(f"{name} must be a whole number, not {type(value).__name__}")
    if value < least or (type(value) is int and value > LARGEST_POSITION):
        raise ValueError(f"{name} must be from {least} to 2**53, not {value}")


def check_switches(rope: bool | str, causal: bool | str, window: int | None, dropout_p: float) -> None:
    """The options that a module knows when it is built."""
    for name, value, choices in (("rope", rope, ROPE), ("causal", causal, CAUSAL)):
        if type(value) is not bool and (getattr(value, "shape", None) or value not in choices):
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    if window is not None:
        check_position("window", window, 1)
    check_dropout(dropout_p)


def _check_options(
    name: str, q: Tensor, scores: tuple[int, int, int, int], ends: tuple[int, ...], options: dict[str, Any]
) -> None:
    """`ends` are the positions behind the last tokens."""
    batch, heads, _, keys = scores
    check_switches(options["rope"], options["causal"], options["window"], options["dropout_p"])
    check_scores(name, q, options["scale"], options["rope"], options["rope_base"])
    check_beta(beta := options["beta"], heads, q)
    if options["sinks"] is not None:
        check_tensor("sinks", options["sinks"], (heads,), like=q)
        if isinstance(beta, Tensor) or beta not in (0, 1):
            raise ValueError("sinks take the place of beta, so pass only one of them")
    if (mask := options["mask"]) is not None:
        if getattr(mask, "ndim", 0) > 2:
            check_pairwise("mask", mask, scores, q, (torch.bool,))
        else:
            check_tensor("mask", mask, (batch, keys), like=q, dtype=torch.bool)
    if options["bias"] is not None:
        check_pairwise("bias", options["bias"], scores, q, (q.dtype, torch.float32))
    if options["rope_cos"] is not None or options["rope_sin"] is not None:
        if not options["rope"]:
            raise ValueError("rope_cos and rope_sin need rope, which is False")
        _check_tables(options["rope_cos"], options["rope_sin"], q, max(ends))


def _check_tables(cos: Tensor, sin: Tensor, q: Tensor, positions: int) -> None:
    samples = () if getattr(cos, "ndim", 0) < 3 else (1 if cos.shape[0] == 1 else q.shape[0],)
    check_tensor("rope_cos", cos, (*samples, "P", q.shape[-1] // 2), like=q)
    check_tensor("rope_sin", sin, cos.shape, like=q)
    if cos.shape[-2] < positions:
        raise ValueError(f"rope_cos and rope_sin must have rows for {positions} positions, not {cos.shape[-2]}")
    if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
        raise ValueError("rope_cos and rope_sin get no gradient; detach them, or turn q and k yourself")


def _run(
    kernels: Callable[..., Tensor],
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    beta: float | Tensor,
    sinks: Tensor | None,
    rope: bool | str,
    rope_base: float,
    rope_cos: Tensor | None,
    rope_sin: Tensor | None,
    scale: float | None,
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool | str,
    window: int | None,
    dropout_p: float,
    q_offset: int | None = None,
    k_offset: int = 0,
    offset: int = 0,
) -> Tensor:
    """Without k and v, q is packed."""
    layout, queries, keys = ("bth", q.shape[1], q.shape[1]) if k is None else ("bht", q.shape[2], k.shape[2])
    first_key = int(k_offset + offset)
    shift = int(first_query(queries, keys, causal, q_offset, first_key)) - first_key
    betas, number = (beta, 0.0) if isinstance(beta, Tensor) else (sinks, float(beta))

    # Scores depend only on the distance between two positions, so the kernels' own table starts at the first key.
    turns, base = None, float(rope_base) if rope else None
    if rope and (rope_cos is not None or not 0 <= shift <= keys):
        spans = (keys, first_key), (queries, first_key + shift)
        parts = [torch.stack(rope_turns(q, *span, rope_base, rope_cos, rope_sin), dim=-1) for span in spans]
        turns, base = torch.cat(parts, dim=-3).flatten(-2), None
        turns = turns if turns.ndim == 3 else turns[None]
    if mask is not None and mask.ndim > 2:  # in float32, the bias's gradient is not rounded before it is summed
        bias, mask = hidden_in(q.new_zeros(()) if bias is None else bias.float(), mask), None
    if k is not None and v is not None and k.shape[1] != q.shape[1]:
        (q, k, v, bias), layout = in_groups(q, k, v, bias), "bght"
        mask = None if mask is None else mask[:, None].expand(-1, q.shape[1], -1)

    tensors = q, k, v, betas, bias, mask, turns, draw_seeds(q.device) if dropout_p else None
    arguments = Arguments(
        *tensors,
        layout=layout,
        scale=scale_for(q, scale),
        beta=number,
        sinks=sinks is not None,
        rope_base=base,
        halves=rope == "half",
        causal=bool(causal),
        window=None if window is None else int(window),
        shift=shift,
        dropout_p=float(dropout_p),
    )
    return kernels(*arguments).flatten(1, 2) if layout == "bght" else kernels(*arguments)


_fused, _native = partial(_run, attention), partial(_run, native.attention)
_apart = Operator("beta_attention", _check, reference.beta_attention, fused=_fused, cpu=_native)
_packed = Operator("beta_attention_packed", _check_packed, reference.beta_attention_packed, fused=_fused, cpu=_native)
