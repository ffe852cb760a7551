"""`align_modalities`, labelled B×N×T×C, and the contrastive loss."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from fastfusion import ops, reference
from fastfusion.bench.harness.compiling import compiled
from fastfusion.bench.harness.mode import EAGER, GRAPHED, Mode, by
from fastfusion.bench.harness.problem import Problem, eager_and_compiled
from fastfusion.bench.harness.sizes import Sizes


def _plain(x: Tensor) -> tuple[Tensor, Tensor]:
    """The reference without its handling of masks."""
    main, others = x.split([1, x.shape[1] - 1], dim=1)
    cos = cosine_similarity(main, others, dim=-1)
    return main.squeeze(1) + (cos.sigmoid()[..., None] * others).sum(1), cos.mean(-1).float()


def _sums_first(x: Tensor) -> tuple[Tensor, Tensor]:
    """Divides the sums and not the tokens, and unrolls the modalities, so that Inductor needs fewer passes."""
    main, *others = x.float().unbind(1)
    squares = main.square().sum(-1).clamp(min=1e-16)
    cosines = [(main * y).sum(-1) * (squares * y.square().sum(-1).clamp(min=1e-16)).rsqrt() for y in others]
    fused = sum((cos.sigmoid()[..., None] * y for cos, y in zip(cosines, others, strict=True)), main)
    return fused.to(x.dtype), torch.stack(cosines, dim=1).mean(-1)


def _problem(shape: tuple[int, ...], mode: Mode = GRAPHED) -> Problem:
    contenders = eager_and_compiled(ops.align_modalities, _plain) | {"compiled, sums first": compiled(_sums_first)}
    if not mode.on_gpu:
        contenders["eager, sums first"] = _sums_first
    floor = mode.floor_bytes(math.prod(shape) // shape[1], shape[1] + 1, 2 * shape[1] + 1)
    return Problem(
        mode.label(by(*shape)), lambda: [mode.noise(*shape)], contenders, reference.align_modalities, mode, floor
    )


def _loss(batch: int, pairs: int, mode: Mode) -> Problem:
    return Problem(
        mode.label(f"contrastive loss {by(batch, pairs)}"),
        lambda: [mode.leaf(torch.rand(batch, pairs))],  # a similarity is float32 whatever the tokens are
        eager_and_compiled(ops.contrastive_loss, reference.contrastive_loss),
        reference.contrastive_loss,
        mode,
    )


def at(shape: tuple[int, ...], _: None, mode: Mode) -> Problem:
    if shape[1] < 2:
        raise ValueError("N must be at least 2")
    return _problem(shape, mode)


def problems() -> Iterator[Problem]:
    yield _problem((2048, 3, 8, 512))
    yield _problem((200, 5, 50, 384))
    yield _problem((8, 3, 8, 512), EAGER)
    yield _loss(8, 2, EAGER)


def random_problem(sizes: Sizes, mode: Mode) -> Problem:
    return _problem(sizes.tokens(), mode)


def random_loss(sizes: Sizes, mode: Mode) -> Problem:
    return _loss(sizes.of("batch"), sizes.of("modalities") - 1, replace(mode, dtype=torch.float32))
