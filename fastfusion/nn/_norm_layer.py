"""How tools that look for PyTorch's batch norms find the one inside a `BatchNormAct`.

Were `BatchNormAct` itself such a norm, a tool that replaces it would drop the activation. So it has a child that is
one. The child holds no state of its own: it reads and writes its owner's, whose state-dict keys therefore stay flat.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch import Tensor, nn

from fastfusion.nn._tools import extended
from fastfusion.ops.batch_norm_act import normalise

_TENSORS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_SETTINGS = ("num_features", "eps", "momentum", "affine", "track_running_stats", "training")
_SHARED = frozenset((*_TENSORS, *_SETTINGS))


class Borrowing(nn.Module):
    """Makes a norm use the state of its `owner`."""

    @property
    def owner(self) -> Any:
        held = self.__dict__["_owner"]  # as an attribute, it would be a child
        if (owner := held() if isinstance(held, weakref.ref) else held) is None:
            raise ReferenceError("the BatchNormAct that held this layer's weights is gone")
        return owner

    def borrow_from(self, owner: nn.Module) -> None:
        """Weakly, or a dropped model would keep its norms until a garbage collection."""
        self.__dict__["_owner"] = weakref.ref(owner)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the layer alone keeps a copy of its owner alive."""
        return super().__getstate__() | {"_owner": self.owner}

    def __getattr__(self, name: str) -> Any:
        if name in _SHARED and "_owner" in self.__dict__:
            return getattr(self.owner, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SHARED and "_owner" in self.__dict__:
            setattr(self.owner, name, value)
        else:
            super().__setattr__(name, value)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """For `norm.requires_grad_(False)`. A walk over each module's own parameters still meets each once."""
        if recurse:
            yield from self.owner.named_parameters(prefix, False, remove_duplicate)
        yield from super().named_parameters(prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        if recurse:
            yield from self.owner.named_buffers(prefix, False, remove_duplicate)
        yield from super().named_buffers(prefix, recurse, remove_duplicate)

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        """The owner's, unless a parent is collecting and so has it already."""
        is_collected = arguments or options.get("destination") is not None
        return super().state_dict(*arguments, **options) if is_collected else self.owner.state_dict(**options)

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        return self.owner.load_state_dict(*arguments, **options)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """For `norm.float()` in a 16-bit model. Moving or casting the owner's tensors twice does no harm."""
        if recurse:
            self.owner._apply(fn, recurse=False)
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in _SETTINGS[:-1])

    def _load_from_state_dict(self, *arguments: Any) -> None:
        nn.Module._load_from_state_dict(self, *arguments)  # a batch norm's own would add a key for its counter


class NormLayer(Borrowing, nn.BatchNorm2d):
    """The child until a tool replaces it. It is called only when it has hooks."""

    def __init__(self, owner: nn.Module) -> None:
        nn.Module.__init__(self)
        del self.__dict__["training"]
        self.borrow_from(owner)

    def forward(self, input: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        norm = self.owner.arguments(input, None, sample_weight)
        return normalise(input, None, norm._replace(negative_slope=1.0))


def adopt(owner: nn.Module, layer: nn.Module) -> nn.Module:
    """The child that `owner` keeps when a tool gives it `layer`. The state of `layer` becomes the owner's."""
    if isinstance(layer, Borrowing) and getattr(owner, "_is_replica", False):  # DataParallel has copied both
        layer.borrow_from(owner)
    if any(isinstance(part, Borrowing) for part in layer.modules()):  # the same child, perhaps wrapped
        return layer
    tensors: dict[str, Any] = {name: getattr(layer, name, None) for name in _TENSORS}
    if tensors["running_mean"] is None:
        layer.__dict__.setdefault("track_running_stats", False)
    elif tensors["num_batches_tracked"] is None:  # a frozen norm has no counter, but loads checkpoints that do
        tensors["num_batches_tracked"] = owner.num_batches_tracked
    for name, value in tensors.items():
        for held in (layer._parameters, layer._buffers, owner._parameters, owner._buffers):
            held.pop(name, None)
        (owner._parameters if isinstance(value, nn.Parameter) else owner._buffers)[name] = value
    for name in _SETTINGS:
        if name in layer.__dict__:
            setattr(owner, name, layer.__dict__.pop(name))
    kind: type = type(layer)
    layer.__class__ = NormLayer if kind is nn.BatchNorm2d else extended(Borrowing, kind)
    cast(Borrowing, layer).borrow_from(owner)
    return layer
