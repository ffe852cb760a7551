"""Pooled attention, against its plain form, eager and compiled. SDPA and FlexAttention cannot add the prior."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from fastfusion import ops, reference
from fastfusion.bench.harness.compiling import WITHOUT_MIXED_REDUCTIONS, compiled
from fastfusion.bench.harness.mode import EAGER, GRAPHED, Mode, by
from fastfusion.bench.harness.problem import Problem, eager_and_compiled
from fastfusion.bench.harness.sizes import Sizes
from fastfusion.bench.peers.pooled_attention import lean_pooled_attention
from fastfusion.bench.peers.rope import tuned_plain_attention

HEADS = 3


def _positional(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda qk, x, alpha, prior: operator(qk, x, alpha=alpha, prior=prior)


def _broadcast_matmul(qk: Tensor, x: Tensor, alpha: Tensor, prior: Tensor) -> Tensor:
    """Writes the output's layout directly, where the reference's einsum transposes it."""
    map = reference.attention_map(*qk.unbind(3), alpha=alpha, prior=prior)
    return (map.transpose(1, 2).flatten(1, 2)[:, None] @ x).unflatten(2, (-1, HEADS))


def _problem(batch: int, segments: int, tokens: int, channels: int, mode: Mode = GRAPHED) -> Problem:
    def inputs() -> list[Tensor]:
        qk, x = (mode.noise(batch, segments, tokens, *rest) for rest in ((2, HEADS, channels // 4), (channels,)))
        return [qk, x, *map(mode.leaf, (torch.ones(HEADS), torch.full((HEADS, tokens, tokens), 1 / tokens)))]

    plain = _positional(reference.pooled_attention_packed)
    contenders = eager_and_compiled(_positional(ops.pooled_attention_packed), plain)
    contenders["compiled, matmul"] = compiled(_broadcast_matmul)
    if mode.on_gpu:
        unmixed = compiled(lambda *inputs: plain(*inputs), WITHOUT_MIXED_REDUCTIONS)
        contenders["compiled, no mix-order reductions"] = unmixed
    else:
        contenders["eager, lean"] = lean_pooled_attention
    # qk and x are read twice and their gradients written; the output is written and its gradient read.
    read = HEADS / 2 + 1
    floor = mode.floor_bytes(batch * segments * tokens * channels, read + HEADS, 2 * read + HEADS)
    context = partial(tuned_plain_attention, tokens, [channels // 4], mode.device)
    label = mode.label(f"{by(batch, segments, tokens)}, C = {channels}")
    return Problem(label, inputs, contenders, plain, mode, floor, context)


def at(shape: tuple[int, ...], _: None, mode: Mode) -> Problem:
    batch, segments, tokens, channels = shape
    if channels % 8:
        raise ValueError("C must be a multiple of 8, since a head has C/4 channels and RoPE turns them in pairs")
    return _problem(batch, segments, tokens, channels, mode)


def problems() -> Iterator[Problem]:
    for sizes in [(64, 20, 150, 64), (64, 20, 150, 256), (24, 9, 198, 96)]:
        yield _problem(*sizes)
    yield _problem(2, 8, 102, 64, EAGER)


def random_problem(sizes: Sizes, mode: Mode) -> Problem:
    sample = (*sizes.grid(), sizes.of("width", 16))
    return _problem(sizes.batch(HEADS, *sample), *sample, mode)
