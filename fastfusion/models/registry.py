"""The table of skeleton models. A recipe names one as its `task`, or as UCFFormer's skeleton backbone."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, is_dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, get_type_hints

from torch import nn

from fastfusion import plugins
from fastfusion.errors import InputError

if TYPE_CHECKING:
    from fastfusion.data import ClipFormat

ENTRY_POINTS = "fastfusion.skeleton_models"

Builder = TypeVar("Builder", bound=Callable[..., nn.Module])


@dataclass(frozen=True)
class NoSettings:
    """The settings of a model that has none."""


class SkeletonModel(NamedTuple):
    build: Callable[[int, "ClipFormat", Any], nn.Module]
    settings: Any  # a dataclass
    head: str
    ablations: tuple[str, ...]


MODELS: dict[str, SkeletonModel] = {}


def register_skeleton_model(
    name: str, *, head: str = "classifier", ablations: Sequence[str] = ()
) -> Callable[[Builder], Builder]:
    """Decorates a function `(classes: int, format: ClipFormat, settings) -> nn.Module`, for [B,C,T,V,P] -> logits.

    If `settings` is annotated with a dataclass, its fields are the keys of a recipe's [model] table. The function
    raises ValueError for settings that cannot work. Another package names its module in an entry point called `name`,
    in the group "fastfusion.skeleton_models".

    Args:
        name: in lower case.
        head: the submodule that gives the logits. Fine-tuning makes it anew, and the report draws its input.
        ablations: the variants that `ablate` runs by default, such as "model.depth=2".

    The network may also have any of these:
        takes_bodies = True: it is called as `network(x, bodies)`, like `MAFormer`.
        takes_votes = True: training calls it with `votes=True` for logits [B,n,classes], and takes a loss on each.
        frame_step = n: it serves any multiple of n frames, so the report scores it at other lengths.
        joint_attention(x): [V,V] for one clip, how much each joint (row) takes from each other, for the report.
        cast_weights(dtype): for inference, stores in `dtype` the weights that autocast would cast at every call.
    """

    def register(build: Builder) -> Builder:
        earlier = MODELS[name].build if name in MODELS else build  # a notebook may run its definition twice
        if name != name.lower() or earlier.__module__ != build.__module__:
            raise ValueError(f"a skeleton model needs a name of its own, in lower case, not {name!r}")
        _, _, settings = inspect.signature(build).parameters
        kind: Any = get_type_hints(build, localns={"ClipFormat": Any}).get(settings)
        MODELS[name] = SkeletonModel(build, kind if is_dataclass(kind) else NoSettings, head, tuple(ablations))
        return build

    return register


def skeleton_model(name: str, key: str = "task", others: Collection[str] = ()) -> SkeletonModel:
    """The model that a recipe names under `key`, which could also have named one of `others`."""
    if name not in MODELS:
        installed = plugins.installed(ENTRY_POINTS)
        if name not in installed:
            known = ", ".join(sorted({*MODELS, *installed, *others}))
            raise InputError(f"'{key}' must be one of {known}, not '{name}'; if a package has that model, install it")
        plugins.load(installed[name])
        if name not in MODELS:
            raise InputError(f"{plugins.describe(installed[name])} registers no model called '{name}'")
    return MODELS[name]
