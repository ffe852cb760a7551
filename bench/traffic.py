"""Counts the launches of a training step and the bytes that each moves: `python -m bench.traffic [STEP...] [--list]`.

It needs no GPU. The fused path runs on CPU tensors that are never filled, and every launch is noted and skipped.
A launch is charged once for each tensor that it reads or writes, as if caches served repeats and nothing else.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import KernelInterface

from fastfusion import backend, models, use_backend
from fastfusion.models.backbones import ResNet
from fastfusion.nn import FTMT
from fastfusion.shapes import channels_last

_SKIMMED = {("csa_summary", "x")}  # only its corners are read
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_OVERWRITING = {"copy_", "fill_", "zero_"}


class Launch(NamedTuple):
    name: str  # a Triton kernel's, or "aten." and an operator's
    bytes: int


def _bytes(values: Iterable[Any]) -> int:
    tensors = {(x.data_ptr(), x.numel()): x for x in tree_leaves(list(values)) if isinstance(x, Tensor)}
    return sum(
        x.element_size() * prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
        for x in tensors.values()
    )


class _Inventory(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self._shapes = FakeTensorMode()

    def note_kernel(self, kernel: Any, *arguments: Any, **_: Any) -> None:
        named = zip(kernel.arg_names, arguments, strict=False)
        used = (value for name, value in named if (kernel.__name__, name) not in _SKIMMED)
        self.launches.append(Launch(kernel.__name__, _bytes(used)))

    def note_wide_product(self, a: Tensor, b: Tensor) -> Tensor:
        """cuBLAS's 16-bit product with a float32 result. A CPU would cast the operands first."""
        product = torch.empty(*a.shape[:2], b.shape[2])
        self.launches.append(Launch("aten.bmm", _bytes([a, b, product])))
        return product

    def _note_weight_copy(self, x: Tensor, weight: Tensor) -> None:
        """Each pass of a convolution first copies a weight that is not in its input's memory format."""
        if channels_last(x) and not weight.is_contiguous(memory_format=torch.channels_last):
            self.launches.append(Launch("aten.copy_", 2 * _bytes([weight])))

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        with self:  # into launchers, and into `contiguous` and the like, which arrive whole from there
            if operator.namespace == "fastfusion":
                return operator._op_dk(torch.DispatchKey.CPU, *args, **kwargs)
            if operator.has_kernel_for_dispatch_key(_COMPOSITE):
                return operator._op_dk(_COMPOSITE, *args, **kwargs)
        if operator.is_view or "empty" in name or name == "_unsafe_view":
            return operator(*args, **kwargs)
        if name.startswith("convolution"):
            self._note_weight_copy(*(args[1:3] if name.endswith("backward") else args[:2]))
        read = _bytes(args[1:] if name in _OVERWRITING else args)
        if operator._schema.is_mutable:
            result = kwargs.get("out", args[0])
        else:
            with self._shapes:
                fakes, options = tree_map_only(Tensor, _allocate, (args, kwargs))
                result = operator(*fakes, **options)
            result = tree_map_only(Tensor, _allocate, result)
        self.launches.append(Launch(f"aten.{name}", read + _bytes([result])))
        return result


def _allocate(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)


@contextmanager
def _counting() -> Iterator[list[Launch]]:
    inventory = _Inventory()
    with (
        mock.patch.object(KernelInterface, "__getitem__", lambda kernel, _: partial(inventory.note_kernel, kernel)),
        mock.patch.object(backend, "_obstacle", lambda _: None),
        mock.patch.object(backend, "_watched", lambda: False),  # this mode does see into the kernels
        mock.patch("fastfusion.kernels.common.rope._tables", {}),  # those built here hold no values
        mock.patch("fastfusion.kernels.linear_act._wide_product", inventory.note_wide_product),
        use_backend("fused"),
        inventory,
    ):
        yield inventory.launches


def step(module: nn.Module, x: Tensor) -> list[Launch]:
    """One forward and backward pass under bfloat16 autocast, after a first that builds the tables."""
    with _counting() as launches:
        for _ in range(2):
            launches.clear()
            module.zero_grad()
            x.grad = None
            with torch.autocast("cpu", torch.bfloat16):
                y = module(x)
            y.backward(torch.empty_like(y))
    return launches


def _encoder(batch: int) -> list[Launch]:
    return step(FTMT(), torch.empty(batch, 3, 8, 512, dtype=torch.bfloat16, requires_grad=True))


def _resnet() -> list[Launch]:
    return step(ResNet(weights="random"), torch.empty(8, 8, 224, 224, 3).permute(0, 1, 4, 2, 3))


STEPS: dict[str, Callable[[], list[Launch]]] = {
    "maformer": lambda: step(models.MAFormer(60), torch.empty(32, 3, 120, 25, 2)),
    "encoder-8": partial(_encoder, 8),
    "encoder-512": partial(_encoder, 512),
    "resnet-50": _resnet,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(STEPS)}; default: all")
    parser.add_argument("--list", action="store_true", help="every launch in order, not totals by name")
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"no such step: {', '.join(sorted(unknown))}")
    for name in options.steps or STEPS:
        launches = STEPS[name]()
        print(f"{name}: {len(launches)} launches, {sum(launch.bytes for launch in launches) / 1e6:,.0f} MB")
        totals, counts = Counter[str](), Counter(launch.name for launch in launches)
        for launch in launches:
            totals[launch.name] += launch.bytes
        for label, size in launches if options.list else totals.most_common():
            print(f"  {size / 1e6:10,.1f} MB  {label}{'' if options.list else f' × {counts[label]}'}")


if __name__ == "__main__":
    main()
