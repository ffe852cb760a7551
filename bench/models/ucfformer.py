"""UCFFormer's training step in bfloat16 from a CUDA graph: forward, loss, backward and fused SGD with momentum."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.harness.machine import DEVICE, HALF
from bench.harness.problem import require_close
from bench.harness.results import OURS, Row, failed
from bench.harness.timing import Work, capture, device_times, peak_mib
from bench.peers.ucfformer import PlainHead, PlainUCFFormer, broadcast_attention
from fastfusion import ops, use_backend
from fastfusion.models import UCFFormer
from fastfusion.models.backbones import STGCN, DeepConvLSTM, ResNet
from fastfusion.nn.ftmt import Fusion

CLASSES, STEPS = 27, 8
EAGER = "eager, no graph"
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


SETUPS: dict[str, Callable[[], Setup]] = {
    "encoder and classifier, batch 8": partial(head, 8),
    "encoder and classifier, batch 512": partial(head, 512),
    "sequential encoder, batch 48 × 2 modalities × 12 steps × 256": partial(head, 48, "sequential", 2, 256, 12),
    "whole model R (ResNet-50, ST-GCN, DeepConvLSTM), batch 8": partial(_whole, 8, shift=False),
    "whole model T (temporal shift), batch 8": partial(_whole, 8, shift=True),
}


def _results(model: nn.Module, inputs: Any, labels: Tensor, *, half: bool) -> list[Tensor]:
    """The logits and the gradient of the position table, which passes through the whole encoder."""
    with torch.autocast(DEVICE, HALF, enabled=half, cache_enabled=False):
        loss, logits = model(inputs if half or isinstance(inputs, dict) else inputs.float(), labels)
    loss.backward()
    (gradient,) = (p.grad for name, p in model.named_parameters() if name.endswith("position") and p.grad is not None)
    model.zero_grad()
    return [logits.detach(), gradient]


def _training_step(model: nn.Module, inputs: Any, labels: Tensor) -> Work:
    optimizer = torch.optim.SGD(model.parameters(), 5e-4, momentum=0.9, fused=True)

    def step() -> None:
        fresh = inputs.detach().requires_grad_() if isinstance(inputs, Tensor) else inputs
        with torch.autocast(DEVICE, HALF, cache_enabled=False):
            loss, _ = model(fresh, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure_setup(label: str, setup: Callable[[], Setup], peers: bool = True) -> Iterator[Row]:
    """Each contender is first checked against the plain model in float32."""
    torch.manual_seed(0)
    torch.compiler.reset()
    model, inputs, make_plain, attentions = setup()
    labels = torch.randint(CLASSES, (len(inputs if isinstance(inputs, Tensor) else inputs["rgb"]),), device=DEVICE)
    with use_backend("reference"), torch.backends.cudnn.flags(enabled=True, benchmark=False):
        truth = _results(make_plain(ATTENTIONS["SDPA"]).to(DEVICE), inputs, labels, half=False)
    contenders: dict[str, nn.Module] = {OURS: Ours(model)}
    for name in attentions if peers else ():
        plain = contenders[f"compiled ({name})"] = make_plain(ATTENTIONS[name])
        plain.compile_parts() if isinstance(plain, PlainUCFFormer) else plain.compile(dynamic=False, fullgraph=True)
    if peers:
        contenders[EAGER] = make_plain(ATTENTIONS["SDPA"])
    works, memory = {}, {}
    for name, contender in contenders.items():
        try:
            with use_backend("fused" if name == OURS else "reference"):
                require_close(_results(contender.to(DEVICE), inputs, labels, half=True), truth)
                step = _training_step(contender, inputs, labels)
                step()  # allocates the momentum, and lets cuDNN try its algorithms
                memory[name] = peak_mib(step)
                works[name] = use_backend("reference")(step) if name == EAGER else capture(step)
        except Exception as failure:
            if name == OURS:
                raise
            yield failed("ucfformer", label, name, failure)
    for name, time in device_times(works).items():
        yield Row("ucfformer", label, name, time, "µs", memory[name])


def measure(match: str = "", peers: bool = True) -> Iterator[Row]:
    for label, setup in SETUPS.items():
        if match in label:
            yield from measure_setup(label, setup, peers)
