"""Attention with one map for each sample and head, shared by all segments."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastfusion.backend import runs_fused, runs_lean
from fastfusion.ops._checks import autocast, check_beta, check_choice, check_like, check_tensor
from fastfusion.ops._dispatch import define, differentiable, only_wanted
from fastfusion.ops.cpu.attention_map_lean import lean_attention_map
from fastfusion.reference.pooled_attention import apply_map as plain_apply_map
from fastfusion.reference.pooled_attention import attention_map as plain_attention_map
from fastfusion.shapes import padded_tokens

ACTIVATIONS = ("softmax", "tanh", "relu")
MAX_TOKENS = 4096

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
    return (
        dqk,
        scores.new_empty((heads, tokens, tokens)),
        scores.new_empty((2, heads)),
        dbias,
    )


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
    return only_wanted(ctx, *((dqk, None) if ctx.packed else dqk.unbind(3)), *others)


_fused = differentiable(forward, _save, _gradients)
_fused_apply = differentiable(
    _apply_forward,
    lambda ctx, inputs, _: ctx.save_for_backward(*inputs),
    lambda ctx, dy: _apply_backward(dy, *ctx.saved_tensors, []),
)


def _limit(tokens: int, *samples: int) -> str | None:
    if tokens > MAX_TOKENS:
        return f"there are more than {MAX_TOKENS} tokens"
    return "one sample has 2^30 elements or more" if max(samples) >= 2**30 else None


def prepare(
    q: Tensor,
    k: Tensor | None,
    x: Tensor | None,
    alpha: Tensor | None,
    prior: Tensor | None,
    beta: float | Tensor,
    rope: bool,
    rope_base: float,
    scale: float | None,
    activation: str,
    bias: Tensor | None = None,
) -> tuple[tuple[Any, ...], str | None]:
    """Raises on bad arguments. Returns the inputs of `forward`, and the kernels' limit if they are past it."""
    q = autocast(q)
    if k is None:
        check_tensor("qk", q, ("B", "S", "L", 2, "H", "D"))
    else:
        check_tensor("q", q, "BSLHD")
        check_like("k", k := autocast(k), q.shape, q)
    (batch, segments, tokens), (heads, head_size) = q.shape[:3], q.shape[-2:]
    if x is not None:
        check_like("x", x := autocast(x), (batch, segments, tokens, "C"), q)
    for argument, values, shape in (("alpha", alpha, ()), ("prior", prior, (tokens, tokens))):
        if values is not None:
            check_tensor(argument, values, (heads, *shape), like=q)
    if 0 in q.shape[1:] or (rope and head_size % 2):
        raise ValueError(f"q must have no empty axis but the batch, and an even head size for RoPE: {list(q.shape)}")
    check_beta(beta, heads, q)
    if bias is not None:
        check_tensor("bias", bias, (2, heads, head_size), like=q)
    if scale is not None and not (isinstance(scale, int | float) and abs(scale) < float("inf")):
        raise ValueError(f"scale must be a finite number, not {scale!r}")
    if not rope_base > 0:
        raise ValueError(f"rope_base must be positive, not {rope_base}")
    check_choice("activation", activation, ACTIVATIONS)

    row = max(segments * 2 * head_size, tokens + 15, 0 if x is None else segments * x.shape[3])
    scale = 1 / (segments * head_size**0.5) if scale is None else scale
    betas, number = (beta, 0.0) if isinstance(beta, Tensor) else (None, float(beta))
    inputs = (q, k, x, prior, alpha, betas, bias, number, rope_base if rope else None, scale, activation)
    return inputs, _limit(tokens, tokens * heads * row)


def _attend(name: str, *arguments: Any) -> Tensor:
    """The map of q and k (of a packed q, if k is None), applied to x if there is one. Takes `prepare`'s arguments."""
    inputs, limit = prepare(*arguments)
    q, k, x, prior, alpha, betas, bias, number, base, scale, activation = inputs
    beta = number if betas is None else betas
    if runs_lean(q) and not torch.compiler.is_compiling():  # Inductor has no complex numbers
        qk = q if k is None else torch.stack([q, k], 3)
        map = lean_attention_map(qk, bias, alpha, prior, beta, base, scale, activation)
        return map if x is None else plain_apply_map(map, x)
    if not runs_fused(name, q, limit):
        q = q if bias is None else q + bias.to(q.dtype)
        q, k = q.unbind(3) if k is None else (q, k)
        map = plain_attention_map(
            q,
            k,
            alpha=alpha,
            prior=prior,
            beta=beta,
            rope=base is not None,
            rope_base=base or 1.0,
            scale=scale,
            activation=activation,
        )
        return map if x is None else plain_apply_map(map, x)
    y, map, _, _ = _fused(*inputs)
    return map[..., : q.shape[2]].transpose(1, 2).contiguous() if x is None else y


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

    `alpha` is [H] and `prior` [H,L,L]. `beta` is a number at least 0, or a tensor [H] that gets a gradient. `scale`
    defaults to 1/(S·√D). `activation` may put "tanh" or "relu" in Softmax-β's place. RoPE needs an even D.
    """
    check_tensor("k", k, "BSLHD")
    return _attend("attention_map", q, k, None, alpha, prior, beta, rope, rope_base, scale, activation)


def apply_map(map: Tensor, x: Tensor) -> Tensor:
    """Mix the tokens of every segment of x[B,S,L,C] by map[B,H,L,L]. Returns [B,S,L,H,C]."""
    check_tensor("map", map := autocast(map), "BHLL")
    batch, _, tokens, _ = map.shape
    check_tensor("map", map, (batch, "H", tokens, tokens))
    check_like("x", x := autocast(x), (batch, "S", tokens, "C"), map)
    if not runs_fused("apply_map", x, _limit(tokens, prod(x.shape[1:]) * map.shape[1], prod(map.shape[1:]))):
        return plain_apply_map(map, x)
    return _fused_apply(F.pad(map.transpose(1, 2), (0, padded_tokens(tokens) - tokens)), x)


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
    check_tensor("k", k, "BSLHD")
    check_tensor("x", x, "BSLC")
    return _attend("pooled_attention", q, k, x, alpha, prior, beta, rope, rope_base, scale, activation)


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
    check_tensor("x", x, "BSLC")
    return _attend("pooled_attention", qk, None, x, alpha, prior, beta, rope, rope_base, scale, activation, bias)
