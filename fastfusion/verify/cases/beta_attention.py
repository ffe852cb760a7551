"""In 16-bit types, 7 tokens take the single-tile kernels, 67 the resident ones and 259 the streamed ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastfusion import ops
from fastfusion.verify.case import BFLOAT16, FLOAT32, Case, seeded

TABLES = ("rope_cos", "rope_sin")


def _draw(
    queries: int,
    keys: int,
    head_size: int,
    *,
    heads: int = 1,
    key_heads: int | None = None,
    value_size: int | None = None,
    masked: bool = False,
    learned: bool = False,
    biased: bool = False,
    sink_logits: tuple[float, ...] = (),
    positions: int = 0,
    values: Callable[[Tensor], Tensor] = lambda x: x,
    **options: Any,
) -> dict[str, Any]:
    """A masked call has NaN in its hidden keys, and a second sample that hides them all.

    With `positions`, each of two samples has tables of its own with that many rows, which also scale.
    """
    batch = 2 if masked or positions else 1
    q = values(torch.randn(batch, heads, queries, head_size))
    k = values(torch.randn(batch, key_heads or heads, keys, head_size))
    v = torch.randn(*k.shape[:-1], value_size or head_size)
    if masked:
        mask = torch.rand(batch, keys) < 0.7
        mask[0, 0], mask[0, -1], mask[1] = False, True, False
        k, v = (x.masked_fill(~mask[:, None, :, None], torch.nan) for x in (k, v))
        options["mask"] = mask
    if learned:
        options["beta"] = torch.nn.Parameter(torch.rand(heads) * 4 + 0.1)
    if biased:
        options["bias"] = torch.nn.Parameter(2 * torch.randn(heads, queries, keys))
    if sink_logits:
        options["sinks"] = torch.tensor(sink_logits)
    if positions:
        angles = 7 * torch.rand(batch, positions, head_size // 2)
        options |= {"rope_cos": 1.2 * angles.cos(), "rope_sin": 1.2 * angles.sin()}
    return {"q": q, "k": k, "v": v, **options}


def _draw_packed(length: int, head_size: int, **options: Any) -> dict[str, Any]:
    call = _draw(length, length, head_size, **options)
    return {"qkv": torch.stack([call.pop(name).transpose(1, 2) for name in "qkv"], dim=2), **call}


def _case(
    label: str, *sizes: int, offline: tuple[torch.dtype, ...] = (), gpu_only: bool = False, **options: Any
) -> Case:
    """Three sizes are Lq, Lk and D; two are the L and D of a packed call."""
    operator, draw = ("beta_attention", _draw) if len(sizes) == 3 else ("beta_attention_packed", _draw_packed)
    call = seeded(getattr(ops, operator)) if "dropout_p" in options else None
    draw = partial(draw, *sizes, **options)
    return Case(operator, label, draw, buffers=TABLES, compiled_offline=offline, gpu_only=gpu_only, fusion=call)


def _small(packed: bool) -> dict[str, Any]:
    tensors = {"qkv": torch.randn(2, 11, 3, 2, 16)} if packed else {name: torch.randn(2, 2, 11, 16) for name in "qkv"}
    return {**tensors, "mask": torch.rand(2, 11) < 0.8, "beta": torch.nn.Parameter(torch.rand(2) + 0.5)}


def _constant_values(length: int) -> dict[str, Any]:
    """dout · v and dout · out nearly cancel, which shows up any rounding in the second."""
    call = _draw(length, length, 16, beta=0.5)
    return call | {"v": torch.ones_like(call["v"])}


def _extremes(length: int) -> list[Case]:
    """Rounding turned rows to 16 bits moves huge logits by more than 1, so the rows without RoPE are the sharper."""
    case = partial(_case, beta=0.5)
    sizes, large, offset = (length, length, 16), lambda x: 55 * x, lambda x: x + 1000
    return [
        case(f"logits of ±1e4, {length} tokens", *sizes, values=large),
        case(f"logits of ±1e4, no RoPE, {length} tokens", *sizes, values=large, rope=False),
        case(f"mean 1,000, {length} tokens", *sizes, values=offset),
        case(f"mean 1,000, a small scale, {length} tokens", *sizes, values=offset, scale=1e-3),
        case(f"mean 1,000, a small scale, no RoPE, {length} tokens", *sizes, values=offset, scale=1e-3, rope=False),
        case(f"constant q and k, {length} tokens", *sizes, values=torch.ones_like),
        case(f"constant q and k, no RoPE, {length} tokens", *sizes, values=torch.ones_like, rope=False),
        Case("beta_attention", f"constant v, {length} tokens", partial(_constant_values, length)),
        case(f"all-zero q and k, {length} tokens", *sizes, values=torch.zeros_like),
        case(f"masked, β = 0, {length} tokens", *sizes, masked=True, beta=0.0),
        case(
            f"masked, causal, learned β, {length} tokens", length, 16, heads=2, masked=True, causal=True, learned=True
        ),
    ]


def _options(length: int) -> list[Case]:
    """Each option in each family of kernels. The queries are fewer than the keys, and end in the same tile."""
    sizes, window = (length - 2, length, 12), length // 3
    return [
        _case(
            f"decoding, grouped heads, sinks, a window, halves, {length} tokens",
            *sizes,
            heads=4,
            key_heads=2,
            sink_logits=(-1.0, 0.5, 3.0, 12.0),
            causal="lower_right",
            window=window,
            rope="half",
        ),
        _case(
            f"own tables, offsets, a window both ways, wider values, {length} tokens",
            *sizes,
            positions=length + 9,
            q_offset=8,
            k_offset=9,
            window=window,
            value_size=24,
            beta=0.0,
        ),
        _case(
            f"a bias, dropout, masked, causal, {length} tokens",
            length,
            16,
            biased=True,
            dropout_p=0.25,
            masked=True,
            causal=True,
            learned=True,
        ),
    ]


CASES = [
    Case("beta_attention", "small", partial(_small, False), batched=("q", "k", "v", "mask")),
    Case("beta_attention_packed", "small", partial(_small, True), batched=("qkv", "mask")),
    _case("one token", 1, 1, 2, heads=3),
    _case("3 queries, 5 keys, causal", 3, 5, 8, heads=5, causal=True, learned=True),
    _case("odd head size", 17, 13, 7, rope=False, beta=0.0),
    _case("31 tokens, D = 128", 31, 128, offline=BFLOAT16 + FLOAT32, rope_base=100.0),
    _case("64 tokens, D = 128", 64, 128, offline=BFLOAT16),
    _case("65 tokens, D = 40", 65, 40, heads=2, beta=30.0),
    _case("127 tokens, D = 64", 127, 64, offline=BFLOAT16),
    _case("150 tokens, D = 16", 150, 16),
    _case("150 tokens, D = 32", 150, 32, scale=0.4, offline=BFLOAT16),
    _case("150 tokens, D = 64", 150, 64),
    _case("131 queries, 157 keys, causal", 131, 157, 24, causal=True),
    _case("masked, 16 tokens, D = 64", 16, 64, masked=True, offline=BFLOAT16),
    _case("masked, 160 tokens, D = 64", 160, 64, masked=True, offline=BFLOAT16),
    _case("257 tokens, D = 64", 257, 64, offline=BFLOAT16 + FLOAT32),
    _case("263 tokens, D = 128, causal", 263, 128, causal=True, offline=BFLOAT16 + FLOAT32),
    _case("70 queries, 521 keys, D = 128", 70, 521, 128, offline=BFLOAT16),
    _case("197 tokens, D = 64", 197, 64),
    _case("1 query, 300 keys", 1, 300, 32, heads=2),
    _case("70 queries, 199 keys, causal", 70, 199, 72, causal=True),
    _case("199 queries, 70 keys, causal", 199, 70, 6, causal=True, learned=True),
    _case("1,024 tokens, D = 64", 1024, 64, heads=4, beta=50.0, gpu_only=True),
    _case("1,024 tokens, D = 64, learned β", 1024, 64, heads=4, learned=True, gpu_only=True),
    _case("1,030 tokens, D = 80", 1030, 80, heads=3, gpu_only=True),
    _case("2,053 tokens, D = 128, causal", 2053, 2053, 128, heads=2, causal=True, gpu_only=True),
    _case("RoPE up to position 32,767", 16, 32768, 64, values=lambda x: 2 * x, gpu_only=True),
    _case("32,768 queries", 32768, 16, 64, gpu_only=True),
    _case("sinks of ±1e4 and -inf", 9, 8, heads=3, sink_logits=(1e4, -1e4, -torch.inf)),
    _case("more queries than keys, lower right", 150, 20, 8, causal="lower_right", rope="half", beta=0.0),
    _case("queries far from the keys", 5, 40, 8, q_offset=10**9, k_offset=3, causal=True),
    _case("a window that most queries miss", 200, 30, 8, q_offset=0, k_offset=100, window=2, beta=0.0),
    _case("a bias, halves, 160 tokens, D = 64", 160, 64, biased=True, rope="half", offline=BFLOAT16),
    *_options(7),
    *_options(67),
    *_options(170),
    *_extremes(7),
    *_extremes(67),
    *_extremes(259),
]
