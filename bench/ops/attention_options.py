"""`scaled_dot_product_attention`, and each option of `beta_attention` by itself. Labels are B×H×L×D."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention

from fastfusion import ops, reference
from fastfusion.bench.harness.compiling import compiled
from fastfusion.bench.harness.mode import Mode, by
from fastfusion.bench.harness.problem import Function, Problem
from fastfusion.bench.harness.results import OURS
from fastfusion.bench.peers.rope import rope_turns
from fastfusion.reference.rope import turn

CALLS = ("plain", "learned bias", "padding mask", "causal", "dropout", "grouped heads")
OPTIONS = (
    "bias",
    "dropout",
    "grouped heads",
    "sinks",
    "window",
    "lower right",
    "half RoPE",
    "own tables",
    "narrow values",
)
DROPOUT = 1e-3  # any share takes the same time, and with this one the contenders' results can still be compared
Shape = tuple[int, ...]


def _inputs(shape: Shape, option: str, mode: Mode) -> list[Tensor]:
    """q, k and v as views of projections, and then whatever learns."""
    batch, heads, length, size = shape
    queries = -(-length // 4) if option == "lower right" else length
    key_heads, values = 1 if option == "grouped heads" else heads, size // 2 if option == "narrow values" else size
    sizes = (queries, heads, size), (length, key_heads, size), (length, key_heads, values)
    qkv = [mode.leaf(mode.noise(batch, *each).transpose(1, 2)) for each in sizes]
    if option.endswith("bias"):
        return [*qkv, mode.noise(1, heads, length, length)]
    return [*qkv, mode.noise(heads)] if option == "sinks" else qkv


def _flex(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, **options: Any) -> Any:
    add = None if bias is None else lambda score, _, head, query, key: score + bias[0, head, query, key]
    return flex_attention(q, k, v, add, enable_gqa=k.shape[1] != q.shape[1], **options)


def sdpa_at(shape: Shape, call: str, mode: Mode) -> Problem:
    batch, _, length, _ = shape
    present = torch.arange(length, device=mode.device) < torch.linspace(length, 1, batch, device=mode.device)[:, None]
    options: dict[str, Any] = {
        "padding mask": {"attn_mask": present[:, None, None]},
        "causal": {"is_causal": True},
        "dropout": {"dropout_p": DROPOUT},
        "grouped heads": {"enable_gqa": True},
    }
    ours, torchs, plain = (
        partial(function, **options.get(call, {}))
        for function in (ops.scaled_dot_product_attention, scaled_dot_product_attention, _plain_sdpa)
    )
    contenders: dict[str, Function] = {OURS: ours, "eager SDPA": torchs, "eager": plain, "compiled": compiled(plain)}
    if mode.on_gpu and call in ("plain", "learned bias", "grouped heads"):
        contenders["FlexAttention"] = compiled(_flex)
    oracle = partial(reference.scaled_dot_product_attention, **options.get(call, {}) | {"dropout_p": 0.0})
    return Problem(mode.label(f"{by(*shape)}, {call}"), partial(_inputs, shape, call, mode), contenders, oracle, mode)


def _plain_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    enable_gqa: bool = False,
) -> Tensor:
    """As timm writes it. One head of keys broadcasts by itself."""
    scores = q * q.shape[-1] ** -0.5 @ k.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return torch.dropout(scores.softmax(-1), dropout_p, True) @ v


def option_at(shape: Shape, option: str, mode: Mode) -> Problem:
    """β is 0 and only the options of RoPE have it, so that PyTorch's kernels need no help with anything else."""
    _, heads, length, size = shape
    if size % 2:
        raise ValueError("RoPE needs an even D")
    cos, sin = rope_turns(length, size, mode.device).unbind(-1)
    queries, window = -(-length // 4) if option == "lower right" else length, -(-length // 8)
    options: Any = {
        "dropout": {"dropout_p": DROPOUT},
        "window": {"causal": True, "window": window},
        "lower right": {"causal": "lower_right"},
        "half RoPE": {"rope": "half"},
        "own tables": {"rope": True, "rope_cos": cos, "rope_sin": sin},
    }
    options = {"beta": 0.0, "rope": False} | options.get(option, {})

    def sees(_: Any, __: Any, query: Tensor, key: Tensor) -> Tensor:
        age = query + (length - queries) - key
        return (age >= 0) & (age < options.get("window", length))

    tokens = torch.arange(length, device=mode.device)
    band = sees(None, None, tokens[:queries, None], tokens) if "causal" in options else None

    def beta(
        attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *learned: Tensor, **changes: float
    ) -> Tensor:
        return attend(q, k, v, **options | changes, **({option: learned[0]} if learned else {}))

    def prepare(q: Tensor, k: Tensor, v: Tensor, learned: Tensor | None = None) -> tuple[Any, ...]:
        """The arguments of ordinary attention."""
        if options["rope"]:
            q, k = (turn(x, cos, sin, option == "half RoPE") for x in (q, k))
        if learned is not None and option == "sinks":
            return q, pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1)), pad(learned.view(1, heads, 1, 1), (length, 0))
        return q, k, v, band if learned is None else learned

    def peer(attend: Callable[..., Tensor], before: Callable[..., Any] = prepare) -> Function:
        return lambda *x: attend(*before(*x), options.get("dropout_p", 0.0), enable_gqa=option == "grouped heads")

    contenders: dict[str, Function] = {
        OURS: partial(beta, ops.beta_attention),
        "eager SDPA": peer(scaled_dot_product_attention),
        "eager": peer(_plain_sdpa),
        "compiled": compiled(peer(_plain_sdpa)),
    }
    if options["rope"]:
        contenders["compiled RoPE + SDPA"] = peer(scaled_dot_product_attention, compiled(prepare))
    if mode.on_gpu and option != "dropout":
        blocks = None if band is None else create_block_mask(sees, None, None, queries, length, mode.device)

        def flex(q: Tensor, k: Tensor, v: Tensor, learned: Tensor | None = None) -> Tensor:
            if learned is None or option == "bias":
                return _flex(*prepare(q, k, v)[:3], bias=learned, block_mask=blocks)  # type: ignore[misc]
            out, extras = _flex(q, k, v, return_aux=AuxRequest(lse=True))
            return (out * (extras.lse - learned[:, None]).sigmoid()[..., None]).to(v.dtype)

        contenders["FlexAttention"] = compiled(flex)
    oracle = partial(beta, reference.beta_attention, dropout_p=0.0)
    return Problem(
        mode.label(f"{by(*shape)}, {option}"), partial(_inputs, shape, option, mode), contenders, oracle, mode
    )
