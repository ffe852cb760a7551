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
from fastfusion.recipes.recipe import Recipe
from fastfusion.settings import Count, NonNegative, check_range
from fastfusion.tasks.base import Draw, Feed, Inputs, Task
from fastfusion.tasks.skeleton_steps import cleaning_steps, sampling_steps

STREAM_WEIGHTS = {"joint": 0.6, "bone": 0.6, "motion": 0.4, "bone_motion": 0.4}
FRAME_COUNT_FACTORS = (0.5, 0.75, 1.25, 1.5, 2.0)
MAX_VIEWS, MAX_TIME_BINS = 16, 256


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
    bones_and_motion: bool = False
    keep_parts: bool = False
    time_bins: Count = 1

    def __post_init__(self) -> None:
        check_range("'model.time_bins'", self.time_bins, 1, MAX_TIME_BINS, whole=True)


@dataclass(frozen=True)
class MAFormerInput(Sampling):
    """`views`: outside training, the logits are the mean over this many of `SkeletonSampler.views`."""

    views: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("views", self.views, 1, MAX_VIEWS, whole=True)
        if self.views > 1 and self.frame_sampling != "bins":
            raise InputError(f"views applies only to the frame_sampling bins; set it to 1 for {self.frame_sampling}")


class SkeletonFeed:
    """Samples inside the CUDA graph when the clips are on the GPU, and ahead of it from host memory otherwise."""

    def __init__(self, sampler: SkeletonSampler, *, training: bool, views: int = 1) -> None:
        self.sampler, self.training, self.views = sampler, training, views

    def _sample(self, clips: np.ndarray | Tensor, key: Draw | Tensor) -> Tensor:
        if self.views > 1:
            return self.sampler.views(clips, self.views)
        return self.sampler(clips, key=key if self.training else None)

    def fetch(self, clips: np.ndarray, draw: Draw) -> Inputs:
        if self.sampler.capturable:
            fetched = {"clips": torch.tensor(clips), "key": torch.tensor(draw)}
        else:
            fetched = {"skeleton": self._sample(clips, draw)}
        if (persons := self.sampler.format.persons) > 1:
            # The model skips absent bodies. Their bound travels as a length, so that each gets a graph of its own.
            bound = round_up_bodies(
                self.views * int(self.sampler.bodies[clips].sum()), self.views * len(clips) * persons
            )
            fetched["bodies"] = torch.zeros(bound, dtype=torch.bool)
        return fetched

    def assemble(self, fetched: Inputs) -> Inputs:
        if not self.sampler.capturable:
            return fetched
        return fetched | {"skeleton": self._sample(fetched["clips"], fetched["key"])}


class MAFormerTask(Task):
    ModelSettings = MAFormerSettings
    InputSettings = MAFormerInput
    head = "classifier"
    paper_ablations = (
        *(f"model.mag={mag}" for mag in ("true", "false")),
        *(f"model.groups={groups}" for groups in (4, 8, 16, 32)),
        *(f"model.feed_forward={part}" for part in ("csa", "conv")),
        *(f"model.beta={beta} model.learn_beta=false" for beta in (0, 1, 1.5, 2)),
        "model.beta=1 model.learn_beta=true",
        *(f"model.position={position}" for position in ("rope", "sinusoidal", "none")),
        *(f"model.attention={attention}" for attention in ("pooled", "segment")),
    )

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
        return SkeletonFeed(sampler, training=training, views=1 if training else self.recipe.input.views)

    def logits(self, model: nn.Module, inputs: Inputs) -> Tensor:
        x, bodies = inputs["skeleton"], len(inputs["bodies"]) if "bodies" in inputs else None
        if x.ndim == 5:
            return model(x, bodies)
        return model(x.flatten(0, 1), bodies).unflatten(0, (-1, x.shape[1])).float().mean(1)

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
        return {"clip": model.features(_middle_view(inputs))}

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
        maps = torch.stack(model.attention_maps(_middle_view(inputs)))[:, 0, 0].abs()
        return maps.sum(dim=4).mean(dim=(0, 1, 2)).float().cpu().numpy()

    def example_inputs(self, batch: int) -> Inputs:
        shape = (len(self.format.channels), self.recipe.input.frames, self.layout.joints, self.format.persons)
        views = [self.recipe.input.views] if self.recipe.input.views > 1 else []
        return {"skeleton": 0.3 * torch.randn(batch, *views, *shape)}

    def preprocessing(self) -> str:
        views = self.recipe.input.views
        steps = [
            *cleaning_steps(self.format),
            *sampling_steps(self.recipe.input, self.layout, views),
            f"Arrange the result as [batch, {'view, ' * (views > 1)}channel, frame, joint, person].",
        ]
        return "\n".join(f"{number}. {step}" for number, step in enumerate(steps, start=1))


def _middle_view(inputs: Inputs) -> Tensor:
    x = inputs["skeleton"]
    return x if x.ndim == 5 else x[:, x.shape[1] // 2]
