"""`beta_attention_packed` with RoPE and β = 1. Labels are B×H×L×D."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention

from fastfusion import ops
from fastfusion.bench.harness.compiling import compiled
from fastfusion.bench.harness.mode import EAGER, GRAPHED, Mode, by
from fastfusion.bench.harness.problem import Function, Problem
from fastfusion.bench.harness.results import OURS, Row
from fastfusion.bench.harness.sizes import Sizes
from fastfusion.bench.harness.timing import peak_mib
from fastfusion.bench.peers.attention import PASSES, SDPA, Attend
from fastfusion.bench.peers.rope import rope_turns, turn

SHAPES = [(1280, 3, 150, 16), (1280, 3, 150, 32), (1280, 3, 150, 64), (8, 16, 4096, 64)]
UNTUNED_SHAPES = [(700, 6, 45, 48), (96, 12, 197, 64), (24, 12, 700, 80)]
LONGEST_PLAIN = 1024  # beyond it, the L×L scores alone take longer than any other peer
# FlexAttention's default tiles pad 150 tokens to 256.
SMALL_TILES = {"BLOCK_M": 64, "BLOCK_N": 32, "BLOCK_M1": 32, "BLOCK_N1": 64, "BLOCK_M2": 64, "BLOCK_N2": 32}


def _turned(turns: Tensor, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as [B,H,L,D], from a table made beforehand. Inductor fuses this form; eager mode has `_complex`."""
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    return turn(q, turns), turn(k, turns), v


def _complex(turns: Tensor, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`_turned` in the fewest eager calls."""
    qk, v = qkv.permute(2, 0, 3, 1, 4).split(2)
    pairs = torch.view_as_complex(qk.float().unflatten(-1, (-1, 2))) * torch.view_as_complex(turns)
    q, k = torch.view_as_real(pairs).flatten(-2).to(qkv.dtype).unbind()
    return q, k, v.squeeze(0)


def _with_zero_key(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """An all-zero key and value make the ordinary softmax Softmax-β with β = 1."""
    return q, pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))


def _plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = q * q.shape[-1] ** -0.5 @ k.mT
    top = scores.detach().amax(-1, keepdim=True).clamp(min=0)
    weights = (scores - top).exp()
    return weights / (weights.sum(-1, keepdim=True) + (-top).exp()) @ v


def _flex(q: Tensor, k: Tensor, v: Tensor, tiles: Any = None) -> Tensor:
    out, extras = flex_attention(q, k, v, kernel_options=tiles, return_aux=AuxRequest(lse=True))
    assert extras.lse is not None
    return (out * extras.lse.sigmoid()[..., None]).to(v.dtype)


def _problem(batch: int, heads: int, length: int, head_size: int, mode: Mode = GRAPHED) -> Problem:
    turns = rope_turns(length, head_size, mode.device)

    def prepare_eagerly(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return _with_zero_key(*_complex(turns, qkv))

    def sdpa(prepare: Function, attend: Attend) -> Function:
        return lambda qkv: attend(*prepare(qkv)).transpose(1, 2)

    eager_sdpa = sdpa(prepare_eagerly, scaled_dot_product_attention)
    contenders: dict[str, Function] = {OURS: ops.beta_attention_packed, "eager SDPA": eager_sdpa}
    if length <= LONGEST_PLAIN:
        contenders["eager"] = lambda qkv: _plain(*_complex(turns, qkv)).transpose(1, 2)
    prepare = compiled(lambda qkv: _with_zero_key(*_turned(turns, qkv)))
    backends = SDPA if mode.on_gpu else {"SDPA": scaled_dot_product_attention}
    contenders |= {f"compiled RoPE + {name}": sdpa(prepare, attend) for name, attend in backends.items()}
    if mode.on_gpu:
        contenders["FlexAttention"] = compiled(lambda qkv: _flex(*_turned(turns, qkv)).transpose(1, 2))
    if mode.on_gpu and length <= LONGEST_PLAIN:
        contenders["FlexAttention, small tiles"] = compiled(
            lambda qkv: _flex(*_turned(turns, qkv), SMALL_TILES).transpose(1, 2)
        )
    if length <= LONGEST_PLAIN:
        contenders["compiled"] = compiled(lambda qkv: _plain(*_turned(turns, qkv)).transpose(1, 2))
    return Problem(
        mode.label(by(batch, heads, length, head_size)),
        lambda: [mode.noise(batch, length, 3, heads, head_size)],
        contenders,
        eager_sdpa,
        mode,
        mode.floor_bytes(batch * heads * length * head_size, *PASSES),
    )


def at(shape: tuple[int, ...], _: None, mode: Mode) -> Problem:
    batch, heads, length, head_size = shape
    if head_size % 2:
        raise ValueError("RoPE needs an even D")
    return _problem(batch, heads, length, head_size, mode)


def problems() -> Iterator[Problem]:
    for shape in SHAPES + UNTUNED_SHAPES:
        yield _problem(*shape)
    yield _problem(24, 8, 8, 64, EAGER)


def random_problem(sizes: Sizes, mode: Mode) -> Problem:
    heads, length, head_size = sizes.of("heads"), sizes.of("length"), sizes.of("head_size", 8)
    batch = sizes.batch(heads, length, max(3 * head_size, min(length, LONGEST_PLAIN)))
    return _problem(batch, heads, length, head_size, mode)


def _step(qkv: Tensor, mask: Tensor | None) -> None:
    out = ops.beta_attention_packed(qkv, mask=mask)
    torch.autograd.grad(out, qkv, out.detach())


def measure(match: str = "") -> Iterator[Row]:
    """Peak memory as the length doubles. A mask keeps the call off cuDNN, so both long paths are measured."""
    for masked in (False, True):
        for length in (4096, 8192, 16384, 32768):
            label = f"memory, 1×16×{length}×64{', masked' if masked else ''}"
            if match in label:
                mask = torch.ones(1, length, dtype=torch.bool, device="cuda") if masked else None
                step = partial(_step, GRAPHED.noise(1, length, 3, 16, 64), mask)
                step()
                yield Row("beta_attention", label, OURS, peak_mib(step), "MiB")
