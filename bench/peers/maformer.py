"""The plain MAFormer in each form that a user might train it in."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fastfusion.bench.harness.compiling import WITHOUT_MIXED_REDUCTIONS, compiled, compiler_options
from fastfusion.bench.peers.csa import collapsed_csa
from fastfusion.bench.peers.pooled_attention import lean_pooled_attention
from fastfusion.nn import CSA, MAG, BatchNormAct, ConvNormAct
from fastfusion.ops._dispatch import Operator, observing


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


def _best_eager_form(operator: Operator, _: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if operator.name == "pooled_attention_packed":
        return lean_pooled_attention(*arguments, **{name: options[name] for name in ("alpha", "prior", "bias")})
    if operator.name == "csa":
        return collapsed_csa(arguments[0], [], *arguments[1:], **options)
    return (collapsed_csa if operator.name == "mag" else operator.reference)(*arguments, **options)


def _channels_first(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, CSA | MAG | ConvNormAct):
            module.register_forward_pre_hook(
                lambda _, inputs: tuple(x if x is None else x.contiguous() for x in inputs)
            )
    return model


LITERAL = "eager"
CPU_FORMS: dict[str, Callable[[nn.Module], Callable[[Tensor], Tensor]]] = {
    LITERAL: lambda model: model,
    "eager, channels-first": _channels_first,
    "eager, collapsed and lean": lambda model: observing(_best_eager_form)(model.forward),
    "compiled": compiled,
}
"""Each gives a model's forward pass, to be run under `use_backend("reference")`."""
