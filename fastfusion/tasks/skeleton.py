"""Any registered skeleton model, on skeleton clips."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from fastfusion.data import Clips, Sampling, SkeletonSampler
from fastfusion.data.cleaning.skeleton import skeleton_steps
from fastfusion.data.sampling.plain import skeleton_frames
from fastfusion.data.sampling.steps import numbered, skeleton_input
from fastfusion.errors import InputError
from fastfusion.models import round_up_bodies
from fastfusion.models.registry import skeleton_model
from fastfusion.recipes.recipe import Recipe
from fastfusion.settings import between
from fastfusion.tasks.base import Criterion, Draw, Feed, Inputs, Probes, Task, Trained

STREAM_WEIGHTS = {"joint": 0.6, "bone": 0.6, "motion": 0.4, "bone_motion": 0.4}
FRAME_COUNT_FACTORS = (0.5, 0.75, 1.25, 1.5, 2.0)


@dataclass(frozen=True)
class SkeletonInput(Sampling):
    """`views`: outside training, the logits are the mean over this many of `SkeletonSampler.views`."""

    views: Annotated[int, between(1, 16)] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.views > 1 and self.frame_sampling != "bins":
            raise InputError(f"views applies only to the frame_sampling bins; set it to 1 for {self.frame_sampling}")


class SkeletonFeed:
    """Samples inside the CUDA graph when the clips are on the GPU, and ahead of it from host memory otherwise."""

    def __init__(self, sampler: SkeletonSampler, *, training: bool, views: int = 1, bodies: bool = True) -> None:
        """`bodies`: whether the model takes a bound on the bodies that are present, to skip the others."""
        self.sampler, self.training, self.views, self.bodies = sampler, training, views, bodies

    def _sample(self, clips: np.ndarray | Tensor, key: Draw | Tensor) -> Tensor:
        if self.views > 1:
            return self.sampler.views(clips, self.views)
        return self.sampler(clips, key=key if self.training else None)

    def fetch(self, clips: np.ndarray, draw: Draw) -> Inputs:
        if self.sampler.capturable:
            fetched = {"clips": torch.tensor(clips), "key": torch.tensor(draw)}
        else:
            fetched = {"skeleton": self._sample(clips, draw)}
        if self.bodies and (persons := self.sampler.format.persons) > 1:
            # The bound travels as a length, so that each gets a graph of its own.
            bound = round_up_bodies(
                self.views * int(self.sampler.bodies[clips].sum()), self.views * len(clips) * persons
            )
            fetched["bodies"] = torch.zeros(bound, dtype=torch.bool)
        return fetched

    def assemble(self, fetched: Inputs) -> Inputs:
        if not self.sampler.capturable:
            return fetched
        return fetched | {"skeleton": self._sample(fetched["clips"], fetched["key"])}


class SkeletonTask(Task, Probes):
    def __init__(self, recipe: Recipe, classes: Sequence[str], facts: Mapping[str, Any]) -> None:
        super().__init__(recipe, classes, facts)
        self.head, self.modalities = skeleton_model(recipe.task).head, ("skeleton",)

    @classmethod
    def tables(cls, name: str) -> dict[str, type]:
        return {"model": skeleton_model(name).settings, "input": SkeletonInput}

    @classmethod
    def paper_ablations(cls, recipe: Recipe) -> tuple[str, ...]:
        return skeleton_model(recipe.task).ablations

    @classmethod
    def modalities_to_load(cls, recipe: Recipe) -> tuple[str, ...]:
        if "skeleton" not in (recipe.data.modalities or ("skeleton",)):
            raise InputError(f"{recipe.task} reads skeletons, which 'data.modalities' leaves out; try ucfformer")
        return ("skeleton",)

    @property
    def ensemble_weight(self) -> float:
        return STREAM_WEIGHTS[self.recipe.input.stream]

    def meaning(self) -> dict[str, Any]:
        return super().meaning() | {"input.stream": self.recipe.input.stream}

    def build_model(self, *, pretrained: bool, lender: Trained | None = None) -> nn.Module:
        try:
            model = skeleton_model(self.recipe.task).build(len(self.classes), self.format, self.recipe.model)
        except ValueError as error:
            raise InputError(f"the recipe's [model] table: {error}") from error
        if not self.head or self.head not in dict(model.named_modules()):
            raise InputError(f"{self.recipe.task} has no layer '{self.head}'; register it with its last one as `head`")
        return model

    def feed(self, clips: Clips, model: nn.Module, device: torch.device, *, training: bool) -> Feed:
        # The host keeps up with evaluation, which spares the GPU a second copy of the clips.
        sampler = SkeletonSampler(clips, self.recipe.input, device=device, resident=None if training else False)
        views = 1 if training else self.recipe.input.views
        return SkeletonFeed(sampler, training=training, views=views, bodies=getattr(model, "takes_bodies", False))

    def logits(self, model: nn.Module, inputs: Inputs) -> Tensor:
        x, bodies = inputs["skeleton"], _bodies(inputs)
        if x.ndim == 5:
            return model(x, *bodies)
        return model(x.flatten(0, 1), *bodies).unflatten(0, (-1, x.shape[1])).float().mean(1)

    def loss(self, model: nn.Module, inputs: Inputs, labels: Tensor, criterion: Criterion) -> tuple[Tensor, Tensor]:
        network = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        if not getattr(network, "takes_votes", False):
            return super().loss(model, inputs, labels, criterion)
        # With one loss on their mean, the branch that learns first would leave the others nothing to learn.
        votes = model(inputs["skeleton"], *_bodies(inputs), votes=True)
        targets = labels[:, None].expand(-1, votes.shape[1])
        return criterion(votes.flatten(0, 1), targets.flatten()), votes.detach().mean(1)

    def features(self, model: nn.Module, inputs: Inputs) -> dict[str, Tensor]:
        x, read = _middle_view(inputs), []
        with model.get_submodule(self.head).register_forward_pre_hook(lambda _, given: read.append(given[0])):
            logits = model(x)
        return {"clip": (read[-1] if read else logits).reshape(len(x), -1)}  # some use only their head's weights

    def at_frame_counts(self, model: nn.Module) -> dict[int, Task]:
        if not (step := getattr(model, "frame_step", 0)):
            return {}
        trained = self.recipe.input.frames
        others = (max(round(trained * factor / step), 1) * step for factor in FRAME_COUNT_FACTORS)
        return {
            frames: SkeletonTask(self.recipe.with_changes({"input": {"frames": frames}}), self.classes, self.facts)
            for frames in sorted({trained, *others})
        }

    def joint_attention(self, model: Any, inputs: Inputs) -> np.ndarray | None:
        if not hasattr(model, "joint_attention"):
            return None
        return model.joint_attention(_middle_view(inputs)).float().cpu().numpy()

    def example_inputs(self, batch: int) -> Inputs:
        shape = (len(self.format.channels), self.recipe.input.frames, self.format.body.joints, self.format.persons)
        views = [self.recipe.input.views] if self.recipe.input.views > 1 else []
        return {"skeleton": 0.3 * torch.randn(batch, *views, *shape)}

    def plain_inputs(self) -> dict[str, partial[np.ndarray]]:
        keys = ("frames", "frame_sampling", "stream", "normalise", "views")
        return {"skeleton": partial(skeleton_frames, **{key: getattr(self.recipe.input, key) for key in keys})}

    def preprocessing(self) -> str:
        sampling = self.recipe.input
        return numbered([*skeleton_steps(self.format), *skeleton_input(self.format, sampling, sampling.views)])


def _bodies(inputs: Inputs) -> list[int]:
    return [len(inputs["bodies"])] if "bodies" in inputs else []


def _middle_view(inputs: Inputs) -> Tensor:
    x = inputs["skeleton"]
    return x if x.ndim == 5 else x[:, x.shape[1] // 2]
