"""CSA and MAG, against their formulas, eager and compiled. A CPU also tries the collapsed form."""

from collections.abc import Iterator
from functools import partial
from math import prod
from types import ModuleType

from torch import Tensor

from fastfusion import layouts, nn, ops, reference
from fastfusion.bench.harness.compiling import compiled
from fastfusion.bench.harness.mode import EAGER, GRAPHED, Mode, by
from fastfusion.bench.harness.problem import Problem, eager_and_compiled
from fastfusion.bench.harness.sizes import Sizes
from fastfusion.bench.peers.csa import collapsed_csa

GROUPS = 16


def _problem(shape: tuple[int, ...], channels_last: bool = True, mode: Mode = GRAPHED, layout: str = "") -> Problem:
    """MAG if there is a layout of joints, else CSA."""
    if shape[1] % GROUPS:
        raise ValueError(f"C must be a multiple of {GROUPS}, the number of groups")
    parts = [len(part) for part in layouts.resolve(layout).parts] if layout else []

    def inputs() -> list[Tensor]:
        module = nn.MAG(shape[1], layout, GROUPS) if layout else nn.CSA(shape[1], GROUPS)
        return [mode.feature_map(shape, channels_last), *map(mode.leaf, module.weights())]

    def call(source: ModuleType, x: Tensor, *weights: Tensor) -> Tensor:
        return source.mag(x, parts, *weights) if parts else source.csa(x, *weights)

    literal = partial(call, reference)
    label = mode.label(f"{'mag' if layout else 'csa'} {by(*shape)}{', contiguous' * (not channels_last)}")
    contenders = eager_and_compiled(partial(call, ops), literal)
    if not mode.on_gpu:  # on a GPU it compiles to slower code than the literal form

        def collapsed(x: Tensor, *weights: Tensor) -> Tensor:
            return collapsed_csa(x, parts, *weights)

        contenders |= {"eager, collapsed": collapsed, "compiled, collapsed": compiled(collapsed)}
    return Problem(label, inputs, contenders, literal, mode, mode.floor_bytes(prod(shape), 2, 3))


def csa_at(shape: tuple[int, ...], channels_last: bool, mode: Mode) -> Problem:
    return _problem(shape, channels_last, mode)


def mag_at(shape: tuple[int, ...], channels_last: bool, mode: Mode) -> Problem:
    names = {6 * joints: layout.name for joints, layout in layouts.BY_JOINT_COUNT.items()}
    if shape[3] not in names:
        raise ValueError(f"L must be six frames of a built-in skeleton, so one of {', '.join(map(str, names))}")
    return _problem(shape, channels_last, mode, names[shape[3]])


def problems() -> Iterator[Problem]:
    for layout in ("", "ntu25"):
        for width in (64, 256):
            yield _problem((64, width, 20, 150), layout=layout)
    yield _problem((32, 256, 80, 80))
    yield _problem((32, 256, 80, 80), channels_last=False)
    yield _problem((8, 96, 37, 53))
    yield _problem((2, 64, 14, 14), mode=EAGER)


def random_csa(sizes: Sizes, mode: Mode) -> Problem:
    return _problem(*sizes.feature_map(GROUPS), mode)


def random_mag(sizes: Sizes, mode: Mode) -> Problem:
    layout = sizes.choice(list(layouts.BUILT_IN.values()))
    sample = (sizes.of("width", GROUPS), sizes.grid()[0], 6 * layout.joints)
    return _problem((sizes.batch(*sample), *sample), True, mode, layout.name)
