"""`align_modalities`, labelled B×N×T×C, and the contrastive loss."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from bench._attention import noise
from bench.problem import Function, Problem, compiled
from bench.results import OURS
from fastfusion import ops, reference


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


def _problem(*shape: int, eager: bool = False) -> Problem:
    contenders: dict[str, Function] = {OURS: ops.align_modalities, "eager": _plain}
    if not eager:
        contenders |= {"compiled": compiled(_plain), "compiled, sums first": compiled(_sums_first)}
    label = "×".join(map(str, shape)) + (", eager calls" if eager else "")
    floor_bytes = None if eager else 2 * (3 * shape[1] + 2) * math.prod(shape) // shape[1]
    return Problem(label, partial(noise, *shape), contenders, reference.align_modalities, floor_bytes, eager)


def problems() -> Iterator[Problem]:
    yield _problem(2048, 3, 8, 512)
    yield _problem(200, 5, 50, 384)
    yield _problem(8, 3, 8, 512, eager=True)
    yield Problem(
        "contrastive loss 8×2, eager calls",
        lambda: [torch.rand(8, 2, device="cuda", requires_grad=True)],
        {OURS: ops.contrastive_loss, "eager": reference.contrastive_loss},
        reference.contrastive_loss,
        eager=True,
    )
