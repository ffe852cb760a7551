"""`axis_attention_packed`. Labels are B×N×T×H×D and the axis."""

import math
from collections.abc import Iterator
from functools import partial

from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from fastfusion import ops, reference
from fastfusion.bench.harness.compiling import compiled
from fastfusion.bench.harness.mode import EAGER, GRAPHED, Mode, by
from fastfusion.bench.harness.problem import Function, Problem
from fastfusion.bench.harness.results import OURS
from fastfusion.bench.harness.sizes import Sizes
from fastfusion.bench.peers.attention import PASSES, SDPA, Attend

AXES = {"modality": 1, "time": 2}
SHAPES = [(2048, 3, 8, 8, 64), (128, 4, 128, 8, 64)]
UNTUNED_SHAPES = [(300, 5, 27, 6, 48)]
LONGEST_BROADCAST = 16


def _broadcast(qkv: Tensor, axis: str) -> Tensor:
    """The tiny products as multiplies and sums, which Inductor fuses well."""
    dim = AXES[axis]
    q, k, v = qkv.unbind(3)
    scores = (q.unsqueeze(dim + 1) * k.unsqueeze(dim)).sum(-1, keepdim=True) * q.shape[-1] ** -0.5
    return (scores.softmax(dim + 1) * v.unsqueeze(dim)).sum(dim + 1)


def _as_sequences(attend: Attend, axis: str) -> Function:
    def call(qkv: Tensor) -> Tensor:
        grid = qkv if axis == "time" else qkv.transpose(1, 2)
        q, k, v = (x.transpose(1, 2) for x in grid.flatten(0, 1).unbind(2))
        out = attend(q, k, v).transpose(1, 2).unflatten(0, grid.shape[:2])
        return out if axis == "time" else out.transpose(1, 2)

    return call


def at(shape: tuple[int, ...], axis: str, mode: Mode = GRAPHED) -> Problem:
    plain, sdpa = partial(reference.axis_attention_packed, axis=axis), _as_sequences(scaled_dot_product_attention, axis)
    contenders: dict[str, Function] = {OURS: partial(ops.axis_attention_packed, axis=axis), "eager": plain}
    if mode.on_gpu:
        contenders |= {name: _as_sequences(attend, axis) for name, attend in SDPA.items()}
        contenders["FlexAttention"] = compiled(_as_sequences(flex_attention, axis))
    if mode.eager or not mode.on_gpu:  # holding SDPA to a backend costs time on the host
        contenders["eager SDPA"] = sdpa
    if shape[AXES[axis]] <= LONGEST_BROADCAST:
        contenders["compiled broadcast"] = compiled(lambda qkv: _broadcast(qkv, axis))
        if mode.eager:
            contenders["eager broadcast"] = partial(_broadcast, axis=axis)
    else:
        contenders["compiled SDPA"] = compiled(lambda qkv: sdpa(qkv))
    return Problem(
        mode.label(f"{by(*shape)}, {axis}"),
        lambda: [mode.noise(*shape[:3], 3, *shape[3:])],
        contenders,
        plain,
        mode,
        mode.floor_bytes(math.prod(shape), *PASSES),
    )


def problems() -> Iterator[Problem]:
    for axis in AXES:
        for shape in SHAPES + UNTUNED_SHAPES:
            yield at(shape, axis)
        yield at((8, 3, 8, 8, 64), axis, EAGER)


def random_problem(sizes: Sizes, mode: Mode) -> Problem:
    modalities, steps, heads, head_size = (*map(sizes.of, ("modalities", "steps", "heads")), sizes.of("head_size", 8))
    batch = sizes.batch(modalities, steps, heads, max(3 * head_size, steps))
    return at((batch, modalities, steps, heads, head_size), sizes.choice(list(AXES)), mode)
