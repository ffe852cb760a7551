"""MAFormer on skeleton clips."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from fastfusion.data import Clips, Sampling, SkeletonSampler
from fastfusion.errors import InputError
from fastfusion.layouts import Layout
from fastfusion.models import round_up_bodies
from fastfusion.models.maformer import SEGMENT_FRAMES, MAFormer
from fastfusion.nn import ConvNormAct
from fastfusion.training.recipe import Recipe
from fastfusion.training.settings import Count, NonNegative
from fastfusion.training.task import Draw, Feed, Inputs, Task
from fastfusion.training.tasks.skeleton_steps import cleaning_steps, sampling_steps

STREAM_WEIGHTS = {"joint": 0.6, "bone": 0.6, "motion": 0.4, "bone_motion": 0.4}
FRAME_COUNT_FACTORS = (0.5, 0.75, 1.25, 1.5, 2.0)


@dataclass(frozen=True)
class MAFormerSettings:
    """The keyword arguments of `models.MAFormer`."""

    widths: tuple[Count, ...] = (64, 64, 128, 128, 256, 256, 256, 256)
    attention: Literal["pooled", "segment"] = "pooled"
    mag: bool = True
    groups: Count = 16
    heads: Count = 3
    beta: NonNegative = 1.0
    learn_beta: bool = False
    activation: Literal["softmax", "tanh", "relu"] = "softmax"
    position: Literal["rope", "sinusoidal", "none"] = "rope"
    feed_forward: Literal["csa", "conv"] = "csa"
    joint_embedding: bool = False


class SkeletonFeed:
    """Samples inside the CUDA graph when the clips are on the GPU, and ahead of it from host memory otherwise."""

    def __init__(self, sampler: SkeletonSampler, *, training: bool) -> None:
        self.sampler, self.training = sampler, training

    def fetch(self, clips: np.ndarray, draw: Draw) -> Inputs:
        if self.sampler.capturable:
            fetched = {"clips": torch.tensor(clips), "key": torch.tensor(draw)}
        else:
            fetched = {"skeleton": self.sampler(clips, key=draw if self.training else None)}
        if (persons := self.sampler.format.persons) > 1:
            # The model skips absent bodies. Their bound travels as a length, so that each gets a graph of its own.
            bound = round_up_bodies(int(self.sampler.bodies[clips].sum()), len(clips) * persons)
            fetched["bodies"] = torch.zeros(bound, dtype=torch.bool)
        return fetched

    def assemble(self, fetched: Inputs) -> Inputs:
        if not self.sampler.capturable:
            return fetched
        return fetched | {"skeleton": self.sampler(fetched["clips"], key=fetched["key"] if self.training else None)}


class MAFormerTask(Task):
    ModelSettings = MAFormerSettings
    InputSettings = Sampling
    head = "classifier"

    @classmethod
    def modalities_to_load(cls, recipe: Recipe) -> tuple[str, ...]:
        if "skeleton" not in (recipe.data.modalities or ("skeleton",)):
            raise InputError("MAFormer reads skeletons, which 'data.modalities' leaves out; try the recipe ucfformer")
        return ("skeleton",)

    @property
    def modalities(self) -> tuple[str, ...]:
        return ("skeleton",)

    @property
    def ensemble_weight(self) -> float:
        return STREAM_WEIGHTS[self.recipe.input.stream]

    @property
    def layout(self) -> Layout:
        assert self.format.layout is not None
        return self.format.layout

    def check_source(self, source: Task) -> None:
        super().check_source(source)
        if source.recipe.input.stream != self.recipe.input.stream:
            raise InputError(f"learned the {source.recipe.input.stream} stream, not {self.recipe.input.stream}")

    def build_model(self, *, pretrained: bool) -> MAFormer:
        options = dataclasses.asdict(self.recipe.model)
        try:
            return MAFormer(len(self.classes), self.layout, in_channels=len(self.format.channels), **options)
        except ValueError as error:
            raise InputError(f"the recipe's [model] table: {error}") from error

    def feed(self, clips: Clips, model: nn.Module, device: torch.device, *, training: bool) -> Feed:
        # The host keeps up with evaluation, which spares the GPU a second copy of the clips.
        sampler = SkeletonSampler(clips, self.recipe.input, device=device, resident=None if training else False)
        return SkeletonFeed(sampler, training=training)

    def logits(self, model: nn.Module, inputs: Inputs) -> Tensor:
        return model(inputs["skeleton"], len(inputs["bodies"]) if "bodies" in inputs else None)

    def for_inference(self, model: nn.Module) -> nn.Module:
        assert isinstance(model, MAFormer)
        return model.eval().fold_batch_norm()

    def cast_weights(self, model: nn.Module, dtype: torch.dtype) -> None:
        for module in model.modules():
            if isinstance(module, nn.Linear):
                module.to(dtype)
            elif isinstance(module, ConvNormAct):
                module.conv.weight.data = module.conv.weight.data.to(dtype)

    def features(self, model: nn.Module, inputs: Inputs) -> dict[str, Tensor]:
        assert isinstance(model, MAFormer)
        return {"clip": model.features(inputs["skeleton"])}

    def at_frame_counts(self) -> dict[int, Task]:
        trained = self.recipe.input.frames
        others = (max(round(trained * factor / SEGMENT_FRAMES), 1) * SEGMENT_FRAMES for factor in FRAME_COUNT_FACTORS)
        return {
            frames: MAFormerTask(self.recipe.with_changes({"input": {"frames": frames}}), self.classes, self.facts)
            for frames in sorted({trained, *others})
        }

    def joint_attention(self, model: nn.Module, inputs: Inputs) -> np.ndarray:
        assert isinstance(model, MAFormer)
        # [blocks, heads, frame, joint, frame, joint] of the first person. Learned terms can make an entry negative.
        maps = torch.stack(model.attention_maps(inputs["skeleton"]))[:, 0, 0].abs()
        return maps.sum(dim=4).mean(dim=(0, 1, 2)).float().cpu().numpy()

    def example_inputs(self, batch: int) -> Inputs:
        shape = (len(self.format.channels), self.recipe.input.frames, self.layout.joints, self.format.persons)
        return {"skeleton": 0.3 * torch.randn(batch, *shape)}

    def preprocessing(self) -> str:
        steps = [
            *cleaning_steps(self.format),
            *sampling_steps(self.recipe.input, self.layout),
            "Arrange the result as [batch, channel, frame, joint, person].",
        ]
        return "\n".join(f"{number}. {step}" for number, step in enumerate(steps, start=1))
