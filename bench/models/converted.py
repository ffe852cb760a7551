"""Other people's models after `fastfusion.convert`, against themselves before it. Both run eagerly."""

import copy
from collections.abc import Callable, Container, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastfusion.bench.harness.machine import DEVICE, ON_GPU
from fastfusion.bench.harness.mode import Mode, by
from fastfusion.bench.harness.problem import require_close
from fastfusion.bench.harness.results import OURS, Row, not_run
from fastfusion.bench.harness.timing import LONGEST_TURN_US, Work, cpu_times, peak_mib, wall_times
from fastfusion.bench.harness.training import Training
from fastfusion.bench.peers.ema import ema_network
from fastfusion.conversion import convert

BENCHMARK, PEER = "converted", "original"


class _Translator(nn.Module):
    """`torch.nn.Transformer` with its default dropout and a causal decoder, giving logits for the last token."""

    def __init__(self, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.transformer = nn.Transformer(width, heads, layers, layers, 4 * width, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        return self.transformer(x, x, tgt_mask=mask, tgt_is_causal=True)[:, -1]


def _timm(name: str, **options: Any) -> nn.Module:
    import timm

    return timm.create_model(name, num_classes=10, **options)


class Model(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]


_VIT, _SWIN = partial(_timm, "vit_tiny_patch16_224"), partial(_timm, "swin_tiny_patch4_window7_224")
SMALL = (
    Model("Transformer, width 32, 2 + 2 layers", partial(_Translator, 32, 4, 2), (2, 10, 32)),
    Model("ViT, width 48, 2 blocks", partial(_VIT, img_size=32, patch_size=8, embed_dim=48, depth=2), (2, 3, 32, 32)),
    Model(
        "Swin, width 24, 2 + 2 blocks",
        partial(_SWIN, img_size=64, window_size=4, embed_dim=24, depths=(2, 2), num_heads=(3, 6)),
        (2, 3, 64, 64),
    ),
    Model("EMA network, widths 16-32-64", partial(ema_network, (16, 32, 64)), (2, 3, 32, 32)),
)
REALISTIC = (
    Model("Transformer, width 256, 3 + 3 layers", partial(_Translator, 256, 8, 3), (8, 64, 256)),
    *(Model("ViT-Tiny", _VIT, (batch, 3, 224, 224)) for batch in (1, 8)),
    *(Model("Swin-Tiny", _SWIN, (batch, 3, 224, 224)) for batch in (1, 4)),
    Model("EMA network, widths 16-32-64-128-256", partial(ema_network, (16, 32, 64, 128, 256)), (4, 3, 320, 320)),
)


def works(model: Model, mode: Mode) -> dict[str, Work]:
    """A training step, or a call under `no_grad`, once the converted model has given the original's outputs."""
    torch.manual_seed(0)
    original, x = model.build().to(DEVICE), torch.randn(model.shape, device=DEVICE)
    if (report := convert(converted := copy.deepcopy(original))).left or not report.changed:
        raise RuntimeError(f"{model.name} was not converted whole: {report}")
    require_close([converted.eval()(x)], [original.eval()(x)], tolerance=1e-2)
    labels = torch.zeros(len(x), dtype=torch.long, device=DEVICE)

    def work(network: nn.Module) -> Work:
        if mode.training:
            return Training(network.train(), partial(network, x), labels, mode.dtype).step()
        precision = torch.autocast(DEVICE, mode.dtype, enabled=mode.dtype != torch.float32)
        return torch.no_grad()(precision(lambda: network(x)))

    return {OURS: work(converted), PEER: work(original)}


def measure(
    dtype: torch.dtype | None = None, match: str = "", done: Container[str] = (), quick: bool = False
) -> Iterator[Row]:
    dtype = dtype or (torch.bfloat16 if ON_GPU else torch.float32)
    for model in SMALL if quick else (*SMALL, *REALISTIC):
        for mode in (Mode(dtype), Mode(dtype, training=False)):
            if match not in (label := mode.label(f"{model.name}, {by(*model.shape)}")) or label in done:
                continue
            if model.name.startswith(("ViT", "Swin")) and not find_spec("timm"):
                yield not_run(BENCHMARK, label, OURS, "it needs timm, from the 'video' extra")
                continue
            contenders = works(model, mode)
            for work in contenders.values():
                work()  # allocates the momentum
            memory = {name: peak_mib(work) for name, work in contenders.items()}
            times = wall_times(contenders, turn_us=LONGEST_TURN_US) if ON_GPU else cpu_times(contenders)
            yield from (Row(BENCHMARK, label, name, time / 1e3, "ms", memory[name]) for name, time in times.items())
