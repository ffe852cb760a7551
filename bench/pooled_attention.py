"""Pooled attention, against its plain form, eager and compiled. SDPA and FlexAttention cannot add the prior."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bench._plain import tuned_plain_attention
from bench.problem import Problem, compiled
from bench.results import OURS
from fastfusion import ops, reference

HEADS = 3


def _positional(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda qk, x, alpha, prior: operator(qk, x, alpha=alpha, prior=prior)


def _broadcast_matmul(qk: Tensor, x: Tensor, alpha: Tensor, prior: Tensor) -> Tensor:
    """Writes the output's layout directly, where the reference's einsum transposes it."""
    map = reference.attention_map(*qk.unbind(3), alpha=alpha, prior=prior)
    return (map.transpose(1, 2).flatten(1, 2)[:, None] @ x).unflatten(2, (-1, HEADS))


def _problem(batch: int, segments: int, tokens: int, channels: int, eager: bool = False) -> Problem:
    def inputs() -> list[Tensor]:
        qk = torch.randn(batch, segments, tokens, 2, HEADS, channels // 4, device="cuda", dtype=torch.bfloat16)
        x = torch.randn(batch, segments, tokens, channels, device="cuda", dtype=torch.bfloat16)
        learned = torch.ones(HEADS, device="cuda"), torch.full((HEADS, tokens, tokens), 1 / tokens, device="cuda")
        return [tensor.requires_grad_() for tensor in (qk, x, *learned)]

    plain = _positional(reference.pooled_attention_packed)
    contenders = {OURS: _positional(ops.pooled_attention_packed), "eager": plain, "compiled": compiled(plain)}
    contenders["compiled, matmul"] = compiled(_broadcast_matmul)
    # qk and x are read twice and their gradients written; the output is written and its gradient read.
    floor = int(2 * batch * segments * tokens * channels * (3 * (HEADS / 2 + 1) + 2 * HEADS))
    label = f"{batch}×{segments}×{tokens}, C = {channels}{', eager calls' * eager}"
    return Problem(label, inputs, contenders, plain, floor, eager)


def problems() -> Iterator[Problem]:
    for sizes in [(64, 20, 150, 64), (64, 20, 150, 256), (24, 9, 198, 96), (2, 8, 102, 64)]:
        with tuned_plain_attention(sizes[2], [sizes[3] // 4]):
            yield _problem(*sizes, eager=sizes[0] == 2)
