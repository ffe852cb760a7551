"""The plain MAFormer in each form that a user might train it in."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from bench.harness.problem import WITHOUT_MIXED_REDUCTIONS, compiler_options
from fastfusion.nn import CSA, MAG, BatchNormAct, ConvNormAct


def blocks(model: nn.Module) -> Iterable[nn.Module]:
    """Equal blocks share one compile, so this takes a fraction of the whole model's time."""
    return model.get_submodule("blocks").children()


def _all_but_attention(module: nn.Module) -> Iterable[nn.Module]:
    if isinstance(module, CSA | MAG | ConvNormAct | BatchNormAct):
        return [module]
    return [part for child in module.children() for part in _all_but_attention(child)]


@dataclass(frozen=True)
class Form:
    compiled_parts: Callable[[nn.Module], Iterable[nn.Module]] = lambda model: ()
    options: dict[str, Any] = field(default_factory=dict)
    graphed: bool = True
    half: bool = True

    def apply(self, model: nn.Module) -> None:
        for part in self.compiled_parts(model):
            part.compile(**compiler_options(self.options))


# Under torch 2.11 on an H100, the blocks compiled with default options gave wrong gradients, and compiled pooled
# attention failed its own check at 64 channels. The cause is not isolated, so some forms avoid each suspect.
FORMS = {
    "eager + graph": Form(),
    "compiled by block, no mix-order reductions + graph": Form(blocks, WITHOUT_MIXED_REDUCTIONS),
    "compiled except attention + graph": Form(_all_but_attention, WITHOUT_MIXED_REDUCTIONS),
    "compiled by block + graph": Form(blocks),
    "compiled whole, no mix-order reductions + graph": Form(lambda model: [model], WITHOUT_MIXED_REDUCTIONS),
    "compiled whole + graph": Form(lambda model: [model]),
    "eager": Form(graphed=False),
    "eager float32": Form(graphed=False, half=False),
}
