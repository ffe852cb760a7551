"""UCFFormer's training step: forward, loss, backward and fused SGD with momentum. A GPU replays it from a graph."""

from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastfusion import ops, use_backend
from fastfusion.bench.harness.compiling import obstacle
from fastfusion.bench.harness.machine import DEVICE, HALF, ON_GPU
from fastfusion.bench.harness.mode import Mode
from fastfusion.bench.harness.problem import require_close
from fastfusion.bench.harness.results import OURS, Row, failed, not_run
from fastfusion.bench.harness.timing import Work, capture, cpu_times, device_times, peak_mib
from fastfusion.bench.peers.ucfformer import PlainHead, PlainUCFFormer, broadcast_attention
from fastfusion.models import UCFFormer
from fastfusion.models.backbones import STGCN, DeepConvLSTM, ResNet
from fastfusion.nn.ftmt import Fusion
from fastfusion.runtime.hardware import choose_dtype

CLASSES, STEPS = 27, 8
EAGER = "eager, no graph" if ON_GPU else "eager"
ATTENTIONS = {"SDPA": F.scaled_dot_product_attention, "broadcast": broadcast_attention}


class Features(nn.Identity):
    out_features = 512


class Ours(nn.Module):
    def __init__(self, model: UCFFormer) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor | dict[str, Tensor], labels: Tensor) -> tuple[Tensor, Tensor]:
        logits, similarity = self.model.classify(inputs) if isinstance(inputs, Tensor) else self.model(inputs)
        return F.cross_entropy(logits, labels) + 0.2 * ops.contrastive_loss(similarity), logits


# Our model, its input, a maker of the plain model from an attention, and the attentions to try.
Setup = tuple[UCFFormer, Any, Callable[..., nn.Module], tuple[str, ...]]


def head(
    batch: int, fusion: Fusion = "simultaneous", modalities: int = 3, dim: int = 512, steps: int = STEPS, **options: Any
) -> Setup:
    backbones = {str(n): Features() for n in range(modalities)}
    model = UCFFormer(CLASSES, backbones, fusion=fusion, dim=dim, steps=steps, **options)
    tokens = torch.randn(batch, modalities, steps, dim, device=DEVICE, dtype=HALF, requires_grad=True)
    return model, tokens, partial(PlainHead, model), tuple(ATTENTIONS)


def _whole(batch: int, *, shift: bool) -> Setup:
    video = ResNet(temporal_shift=shift, weights="random")
    model = UCFFormer(CLASSES, {"rgb": video, "skeleton": STGCN("kinect20"), "inertial": DeepConvLSTM()})
    inputs = {
        "rgb": torch.rand(batch, STEPS, 224, 224, 3, device=DEVICE).permute(0, 1, 4, 2, 3),
        "skeleton": torch.randn(batch, STEPS, 3, 15, 20, 1, device=DEVICE),
        "inertial": torch.randn(batch, STEPS, 100, 6, device=DEVICE),
    }
    return model, inputs, partial(PlainUCFFormer, model), ("SDPA",)


def _sensors(batch: int) -> Setup:
    """Without video, and as narrow as the recipe `ucfformer`."""
    backbones = {"skeleton": STGCN("kinect20", widths=(32, 64)), "inertial": DeepConvLSTM(filters=32, hidden=64)}
    model = UCFFormer(CLASSES, backbones, dim=64, heads=4, layers=1)
    inputs = {"skeleton": torch.randn(batch, STEPS, 3, 15, 20, 1), "inertial": torch.randn(batch, STEPS, 100, 6)}
    return model, inputs, partial(PlainUCFFormer, model), ("SDPA",)


SETUPS: dict[str, Callable[[], Setup]] = {
    "encoder and classifier, batch 8": partial(head, 8),
    "encoder and classifier, batch 512": partial(head, 512),
    "sequential encoder, batch 48 × 2 modalities × 12 steps × 256": partial(head, 48, "sequential", 2, 256, 12),
    "whole model R (ResNet-50, ST-GCN, DeepConvLSTM), batch 8": partial(_whole, 8, shift=False),
    "whole model T (temporal shift), batch 8": partial(_whole, 8, shift=True),
}
CPU_SETUPS: dict[str, Callable[[], Setup]] = {
    "encoder and classifier, batch 8": SETUPS["encoder and classifier, batch 8"],
    "ST-GCN and DeepConvLSTM, 64 channels, batch 16": partial(_sensors, 16),
}


def _autocast(dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def _draw(setup: Callable[[], Setup], dtype: torch.dtype) -> tuple[Setup, Tensor]:
    """With its labels, and the same in every process."""
    torch.manual_seed(0)
    model, inputs, make_plain, attentions = setup()
    batch = len(inputs if isinstance(inputs, Tensor) else inputs["skeleton"])
    inputs = inputs.detach().to(dtype).requires_grad_() if isinstance(inputs, Tensor) else inputs
    return (model, inputs, make_plain, attentions), torch.randint(CLASSES, (batch,), device=DEVICE)


def _results(model: nn.Module, inputs: Any, labels: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """The logits and the gradient of the position table, which passes through the whole encoder."""
    with _autocast(dtype):
        loss, logits = model(inputs if isinstance(inputs, dict) else inputs.to(dtype), labels)
    loss.backward()
    (gradient,) = (p.grad for name, p in model.named_parameters() if name.endswith("position") and p.grad is not None)
    model.zero_grad()
    return [logits.detach(), gradient]


def _training_step(model: nn.Module, inputs: Any, labels: Tensor, dtype: torch.dtype) -> Work:
    optimizer = torch.optim.SGD(model.parameters(), 5e-4, momentum=0.9, fused=True)

    def step() -> None:
        fresh = inputs.detach().requires_grad_() if isinstance(inputs, Tensor) else inputs
        with _autocast(dtype):
            loss, _ = model(fresh, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _our_step(setup: Callable[[], Setup], dtype: torch.dtype) -> Work:
    (model, inputs, _, _), labels = _draw(setup, dtype)
    return _training_step(Ours(model), inputs, labels, dtype)


def measure_setup(
    label: str, setup: Callable[[], Setup], peers: bool = True, dtype: torch.dtype = HALF, backend: str = "fused"
) -> Iterator[Row]:
    """Each contender is first checked against the plain model in float32."""
    torch.compiler.reset()
    (model, inputs, make_plain, attentions), labels = _draw(setup, dtype)
    with use_backend("reference"), torch.backends.cudnn.flags(enabled=True, benchmark=False):
        truth = _results(make_plain(ATTENTIONS["SDPA"]).to(DEVICE), inputs, labels, torch.float32)
    contenders: dict[str, nn.Module] = {OURS: Ours(model)}
    for name in attentions if peers else ():
        plain = contenders[f"compiled ({name})"] = make_plain(ATTENTIONS[name])
        plain.compile_parts() if isinstance(plain, PlainUCFFormer) else plain.compile(dynamic=False, fullgraph=True)
    if peers:
        contenders[EAGER] = make_plain(ATTENTIONS["SDPA"])
    works, memory, others = {}, {}, []
    for name, contender in contenders.items():
        if why := obstacle(name):
            others.append(not_run("ucfformer", label, name, why))
            continue
        try:
            with use_backend(own := backend if name == OURS else "reference"):
                require_close(_results(contender.to(DEVICE), inputs, labels, dtype), truth)
                step = _training_step(contender, inputs, labels, dtype)
                step()  # allocates the momentum, and lets cuDNN try its algorithms
                memory[name] = peak_mib(step)
                works[name] = capture(step) if ON_GPU and name != EAGER else use_backend(own)(step)
        except Exception as failure:
            if name == OURS:
                raise
            others.append(failed("ucfformer", label, name, failure))
    times = device_times(works) if ON_GPU else cpu_times(works, partial(_our_step, setup, dtype))
    yield from (Row("ucfformer", label, name, time, "µs", memory[name]) for name, time in times.items())
    yield from others


def measure(
    dtype: torch.dtype | None = None, match: str = "", peers: bool = True, done: Container[str] = ()
) -> Iterator[Row]:
    dtype = dtype or (HALF if ON_GPU else choose_dtype("auto", torch.device("cpu")))
    for name, setup in (SETUPS if ON_GPU else CPU_SETUPS).items():
        if match in (label := Mode(dtype).label(name)) and label not in done:
            yield from measure_setup(label, setup, peers, dtype, "fused" if ON_GPU else "auto")
