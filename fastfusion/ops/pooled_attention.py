"""Attention with one map for each sample and head, shared by all segments."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastfusion import reference
from fastfusion.ops._checks import autocast, check_beta, check_like, check_scores, check_tensor
from fastfusion.ops._dispatch import Operator
from fastfusion.ops._library import define, differentiable
from fastfusion.ops.cpu import pooled_attention as native
from fastfusion.settings import check_choice
from fastfusion.shapes import padded_tokens

ACTIVATIONS = ("softmax", "tanh", "relu")
MAX_TOKENS = 4096


def attention_map(
    q: Tensor,
    k: Tensor,
    *,
    alpha: Tensor | None = None,
    prior: Tensor | None = None,
    beta: float | Tensor = 1.0,
    rope: bool = True,
    rope_base: float = 10000.0,
    scale: float | None = None,
    activation: str = "softmax",
) -> Tensor:
    """alpha · Softmax-β(scale · Σ_segments rope(q)·rope(k)ᵀ) + prior: q, k [B,S,L,H,D] -> [B,H,L,L].

    `alpha` is [H] and `prior` [H,L,L]. `beta` is a number at least 0, or a tensor [H] that gets a gradient. `scale` is
    positive, and 1/(S·√D) by default. `activation` may put "tanh" or "relu" in Softmax-β's place. RoPE needs an even D.
    """
    options = {"beta": beta, "rope": rope, "rope_base": rope_base, "scale": scale, "activation": activation}
    return _attention_map(autocast(q), autocast(k), alpha=alpha, prior=prior, **options)


def apply_map(map: Tensor, x: Tensor) -> Tensor:
    """Mix the tokens of every segment of x[B,S,L,C] by map[B,H,L,L]. Returns [B,S,L,H,C]."""
    return _apply_map(autocast(map), autocast(x))


def pooled_attention(
    q: Tensor,
    k: Tensor,
    x: Tensor,
    *,
    alpha: Tensor | None = None,
    prior: Tensor | None = None,
    beta: float | Tensor = 1.0,
    rope: bool = True,
    rope_base: float = 10000.0,
    scale: float | None = None,
    activation: str = "softmax",
) -> Tensor:
    """`apply_map(attention_map(q, k, ...), x)`: q, k [B,S,L,H,D] and x [B,S,L,C] -> [B,S,L,H,C].

    Under autocast, q, k and x take its dtype; otherwise they must share one. The kernels serve up to 4,096 tokens.
    """
    options = {"beta": beta, "rope": rope, "rope_base": rope_base, "scale": scale, "activation": activation}
    return _apart(autocast(q), autocast(k), autocast(x), alpha=alpha, prior=prior, **options)


def pooled_attention_packed(
    qk: Tensor,
    x: Tensor,
    *,
    bias: Tensor | None = None,
    alpha: Tensor | None = None,
    prior: Tensor | None = None,
    beta: float | Tensor = 1.0,
    rope: bool = True,
    rope_base: float = 10000.0,
    scale: float | None = None,
    activation: str = "softmax",
) -> Tensor:
    """`pooled_attention` on one projection qk[B,S,L,2,H,D], whose gradient is written in one piece.

    `bias` [2,H,D] is added to qk. Giving the projection's bias here saves the pass that sums its gradient.
    """
    options = {"beta": beta, "rope": rope, "rope_base": rope_base, "scale": scale, "activation": activation}
    return _packed(autocast(qk), autocast(x), bias=bias, alpha=alpha, prior=prior, **options)


def _limit(tokens: int, *samples: int) -> str | None:
    if tokens > MAX_TOKENS:
        return f"there are more than {MAX_TOKENS} tokens"
    return "one sample has 2^30 elements or more" if max(samples) >= 2**30 else None


def check_map(name: str, q: Tensor, channels: int, options: dict[str, Any]) -> str | None:
    """For a q of the right rank, packed or not, whose map will mix that many channels."""
    _, segments, tokens, *_, heads, head_size = shape = q.shape
    if 0 in shape[1:]:
        raise ValueError(f"{name} must have no empty axis but the batch, not shape {list(shape)}")
    for argument, sizes in (("alpha", (heads,)), ("prior", (heads, tokens, tokens)), ("bias", (2, heads, head_size))):
        if options.get(argument) is not None:
            check_tensor(argument, options[argument], sizes, like=q)
    check_scores(name, q, options["scale"], options["rope"], options["rope_base"])
    check_beta(options["beta"], heads, q)
    check_choice("activation", options["activation"], ACTIVATIONS)
    return _limit(tokens, tokens * heads * max(segments * 2 * head_size, tokens + 15, segments * channels))


def _check(q: Tensor, k: Tensor, *values: Tensor, **options: Any) -> str | None:
    """`values` is x, where the map is applied."""
    check_tensor("q", q, "BSLHD")
    check_like("k", k, q.shape, q)
    for x in values:
        check_like("x", x, (*q.shape[:3], "C"), q)
    return check_map("q", q, values[0].shape[3] if values else 0, options)


def _check_packed(qk: Tensor, x: Tensor, **options: Any) -> str | None:
    check_tensor("qk", qk, ("B", "S", "L", 2, "H", "D"))
    check_like("x", x, (*qk.shape[:3], "C"), qk)
    return check_map("qk", qk, x.shape[3], options)


def _check_apply(map: Tensor, x: Tensor) -> str | None:
    check_tensor("map", map, "BHLL")
    batch, heads, tokens, keys = map.shape
    if keys != tokens:
        raise ValueError(f"map must have shape [B, H, L, L], not {list(map.shape)}")
    check_like("x", x, (batch, "S", tokens, "C"), map)
    return _limit(tokens, prod(x.shape[1:]) * heads, heads * tokens * tokens)


def map_inputs(segments: int, head_size: int, options: dict[str, Any]) -> tuple[Any, ...]:
    """The inputs of `forward` behind q, k and x."""
    beta, base = options["beta"], float(options["rope_base"]) if options["rope"] else None
    betas, number = (beta, 0.0) if isinstance(beta, Tensor) else (None, float(beta))
    tensors = (options["prior"], options["alpha"], betas, options.get("bias"))
    scale = 1 / (segments * head_size**0.5) if options["scale"] is None else float(options["scale"])
    return *tensors, number, base, scale, options["activation"]


def _fused(q: Tensor, k: Tensor | None, x: Tensor | None = None, **options: Any) -> Tensor:
    y, map, _, _ = _call(q, k, x, *map_inputs(q.shape[1], q.shape[-1], options))
    return map[..., : q.shape[2]].transpose(1, 2).contiguous() if x is None else y


def _fused_apply(map: Tensor, x: Tensor) -> Tensor:
    tokens = map.shape[2]
    return _call_apply(F.pad(map.transpose(1, 2), (0, padded_tokens(tokens) - tokens)), x)


def _native(q: Tensor, k: Tensor | None, x: Tensor | None = None, **options: Any) -> Tensor:
    map = native.attention_map(q, k, *map_inputs(q.shape[1], q.shape[-1], options))
    return map.transpose(1, 2).contiguous() if x is None else native.apply_map(map, x)


def _native_apply(map: Tensor, x: Tensor) -> Tensor:
    return native.apply_map(map.transpose(1, 2), x)


# Between the kernels a map is [B,L,H,padded L]: its rows are the output's (token, head) pairs, in order.


def _fake_forward(q: Tensor, k: Tensor | None, x: Tensor | None, *settings: Any) -> tuple[Tensor, ...]:
    batch, segments, tokens, *_, heads, head_size = q.shape
    shape = (batch, tokens, heads, padded_tokens(tokens))
    y = q.new_empty((0,) if x is None else (batch, segments, tokens, heads, x.shape[3]))
    rotated = q.new_empty((batch, tokens, 2, heads, segments, head_size))
    return y, q.new_empty(shape), q.new_empty(shape, dtype=torch.float32), rotated


def _fake_map_backward(dmap: Tensor, scores: Tensor, rotated: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    batch, tokens, _, heads, segments, head_size = rotated.shape
    dbias = scores.new_empty((2, heads, head_size) if rest[2] else (0,))
    dqk = rotated.new_empty((batch, segments, tokens, 2, heads, head_size))
    return (dqk, scores.new_empty((heads, tokens, tokens)), scores.new_empty((2, heads)), dbias)


_MAP_SETTINGS = "float beta, float? rope_base, float scale, str activation"
forward = define(  # without k, q is packed; without x, the map is the result
    f"pooled_attention(Tensor q, Tensor? k, Tensor? x, Tensor? prior, Tensor? alpha, Tensor? betas,"
    f" Tensor? bias, {_MAP_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor)",
    "pooled_attention:forward",
    _fake_forward,
)
_map_backward = define(
    "attention_map_backward(Tensor dmap, Tensor scores, Tensor rotated, Tensor? alpha, Tensor? betas,"
    f" bool for_bias, {_MAP_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor)",
    "pooled_attention:map_backward",
    _fake_map_backward,
)
_apply_forward = define(
    "apply_map(Tensor map, Tensor x) -> Tensor",
    "pooled_attention:apply_forward",
    lambda map, x: x.new_empty((*x.shape[:3], map.shape[2], x.shape[3])),
)
_apply_backward = define(
    "apply_map_backward(Tensor dy, Tensor map, Tensor x, Tensor[] addends) -> (Tensor, Tensor)",
    "pooled_attention:apply_backward",
    lambda dy, map, x, _: (map.new_empty(map.shape, dtype=torch.float32), x.new_empty(x.shape)),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (_, k, x, _, alpha, betas, _, *ctx.settings), (y, map, scores, rotated) = inputs, output
    ctx.packed = k is None
    ctx.mark_non_differentiable(y if x is None else map, scores, rotated)
    ctx.save_for_backward(None if x is None else map, x, scores, rotated, alpha, betas)


def backward(
    dy: Tensor | None,
    dmap: Tensor | None,
    saved: Sequence[Tensor | None],
    settings: Sequence[Any],
    for_bias: bool,
    addends: Sequence[Tensor] = (),
) -> tuple[Any, ...]:
    """The gradients of the packed qk, x (plus `addends`), the prior, alpha, the betas and the bias."""
    (map, x, *for_map), dx = saved, None
    if x is not None:
        dmap, dx = _apply_backward(dy, map, x, addends)
    dqk, dprior, per_head, dbias = _map_backward(dmap, *for_map, for_bias, *settings)
    return dqk, dx, dprior, *per_head.unbind(), dbias


def _gradients(ctx: Any, dy: Tensor | None, dmap: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    dqk, *others = backward(dy, dmap, ctx.saved_tensors, ctx.settings, ctx.needs_input_grad[6])
    return *((dqk, None) if ctx.packed else dqk.unbind(3)), *others


_call = differentiable(forward, _save, _gradients)
_call_apply = differentiable(
    _apply_forward,
    lambda ctx, inputs, _: ctx.save_for_backward(*inputs),
    lambda ctx, dy: _apply_backward(dy, *ctx.saved_tensors, []),
)
_attention_map = Operator("attention_map", _check, reference.attention_map, fused=_fused, cpu=_native)
_apply_map = Operator("apply_map", _check_apply, reference.apply_map, fused=_fused_apply, cpu=_native_apply)
_apart = Operator("pooled_attention", _check, reference.pooled_attention, fused=_fused, cpu=_native)
_packed = Operator(
    "pooled_attention_packed",
    _check_packed,
    reference.pooled_attention_packed,
    fused=lambda qk, x, **options: _fused(qk, None, x, **options),
    cpu=lambda qk, x, **options: _native(qk, None, x, **options),
)
