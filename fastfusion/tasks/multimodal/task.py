"""UCFFormer on clips of skeletons, inertial sensors and video."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np
import torch
from torch import Tensor, nn

from fastfusion import ops
from fastfusion.data import Clips, Dataset
from fastfusion.data.sampling.frame_cache import BoundedCache, frame_cache
from fastfusion.data.sampling.multimodal import MultimodalSampler
from fastfusion.data.sampling.settings import MultimodalSampling
from fastfusion.errors import InputError
from fastfusion.models import UCFFormer
from fastfusion.models.backbones import STGCN, DeepConvLSTM, MAFormerBackbone, ResNet, SignalNet
from fastfusion.models.backbones.per_window import PerWindow
from fastfusion.models.backbones.signalnet import SHORTEST_WINDOW
from fastfusion.models.registry import skeleton_model
from fastfusion.nn.ftmt import Fusion
from fastfusion.recipes.recipe import Recipe
from fastfusion.tasks.base import Criterion, Feed, Inputs, Probes, Task, Trained, first_misfit
from fastfusion.tasks.multimodal import borrowing, deployment
from fastfusion.tasks.multimodal.feed import FEATURES, ROWS, FrozenFeatures, MultimodalFeed
from fastfusion.tasks.multimodal.fitting import fitted
from fastfusion.tasks.multimodal.presence import reveals_class, withhold
from fastfusion.tasks.multimodal.settings import BACKBONES, MAFORMER_KEYS, InputSettings, ModelSettings

IGNORED_LABEL = -100  # cross_entropy's default
# Scores withhold a modality that reveals the class, so its classes must also be learned without it.
REVEALING_DROPOUT = 0.5


class UCFFormerTask(Task, Probes):
    head = "classifiers"

    def __init__(self, recipe: Recipe, classes: Sequence[str], facts: Mapping[str, Any]) -> None:
        super().__init__(recipe, classes, facts)
        self.modalities = tuple(facts["modalities"])
        self._revealing = [recipe.input.withhold_revealing and m in facts["revealing"] for m in self.modalities]
        self._checked_videos: tuple[object, dict[int, str]] = (None, {})

    @classmethod
    def tables(cls, name: str) -> dict[str, type]:
        return {"model": ModelSettings, "input": InputSettings}

    @classmethod
    def paper_ablations(cls, recipe: Recipe) -> tuple[str, ...]:
        return tuple(f"model.fusion={f} model.mcanet={on}" for on in ("true", "false") for f in get_args(Fusion))

    @classmethod
    def lender_folder(cls, recipe: Recipe) -> str | None:
        if recipe.init_from and recipe.model.backbones_from:
            raise InputError("give either 'init_from' or 'model.backbones_from', not both")
        return recipe.init_from or recipe.model.backbones_from

    @classmethod
    def measure(cls, recipe: Recipe, dataset: Dataset, train: np.ndarray, lender: Trained | None) -> dict[str, Any]:
        held = [modality for modality in dataset.modalities if dataset.has(modality)[train].any()]
        modalities = list(recipe.data.modalities or held)
        source = recipe.data.path or "the synthetic data"
        if lacking := [modality for modality in modalities if modality not in held]:
            raise InputError(f"{source}: no training clip has {lacking[0]}; leave it out of data.modalities")
        revealing = [m for m in modalities if reveals_class(dataset.has(m)[train], dataset.labels[train])]
        if revealing == modalities and recipe.input.withhold_revealing:
            raise InputError(
                f"{source}: which of {', '.join(modalities)} a clip has gives away its class, so no score is fair; "
                "set data.complete_only=true, or name one modality in data.modalities"
            )
        facts: dict[str, Any] = {"modalities": modalities, "revealing": revealing, "inertial": None}
        if "inertial" in modalities and dataset.inertial is not None:
            # A backbone taken from another run needs its input scaled as it was there.
            borrowed = lender and lender.task.facts.get("inertial")
            facts["inertial"] = borrowed or [values.tolist() for values in dataset.inertial.channel_statistics(train)]
        return facts

    def meaning(self) -> dict[str, Any]:
        return borrowing.meaning(self, super().meaning())

    @cached_property
    def sampling(self) -> MultimodalSampling:
        grow = self.recipe.model.inertial.architecture == "signalnet"
        return fitted(self.recipe.input, self.facts["clip_lengths"], self.facts["inertial"], grow=grow)

    def notes(self, dataset: Dataset, clips: np.ndarray) -> list[str]:
        notes = []
        if revealing := " or ".join(self.facts["revealing"]):
            inflated = f"Having {revealing} gives away a training clip's class, and the scores profit from that."
            notes.append(self._withheld() if any(self._revealing) else inflated)
        notes += [
            f"This data has no {m}, which the run also reads." for m in self.modalities if not dataset.has(m).any()
        ]
        notes += [f"Treated as absent: {cause}" for cause in self._checked_videos[1].values()]
        if "rgb" in self.modalities and self.cache.limit and self.cache.unstored:
            notes.append(
                f"{len(self.cache.unstored):,} videos could not be kept in {self.cache.folder} and are decoded at "
                "each use, which is slow; raise input.cache_gigabytes or free some disk space."
            )
        return notes

    def build_model(self, *, pretrained: bool, lender: Trained | None = None) -> UCFFormer:
        settings = self.recipe.model
        borrowed = borrowing.backbone_weights(lender, self) if pretrained and lender else {}
        backbones = {m: self._backbone(m, pretrained=pretrained and m not in borrowed) for m in self.modalities}
        for modality, weights in borrowed.items():
            if name := first_misfit(backbones[modality].state_dict(), weights):
                raise InputError(f"{settings.backbones_from}: its {modality} backbone does not fit, first at '{name}'")
            backbones[modality].load_state_dict(weights)
        options = {
            name: getattr(settings, name) for name in ("fusion", "dim", "heads", "layers", "mcanet", "modality_heads")
        }
        try:
            model = UCFFormer(len(self.classes), backbones, steps=self.sampling.steps, **options)
        except ValueError as error:
            raise InputError(f"[model] does not suit its backbones: {error}") from error
        for modality in self.modalities:
            if getattr(settings, modality).frozen:
                if pretrained and modality != "rgb" and modality not in borrowed:
                    raise InputError(
                        f"a frozen {modality} backbone needs trained weights: set model.backbones_from to a run"
                    )
                model.freeze(modality)
        return model

    def feed(self, clips: Clips, model: nn.Module, device: torch.device, *, training: bool) -> Feed:
        assert isinstance(model, UCFFormer)
        labelled = isinstance(clips, Dataset)
        cache = self.cache if labelled else BoundedCache(Path(), 0)  # prediction leaves nothing on the disk
        sampler = MultimodalSampler(
            clips, self.modalities, self.sampling, statistics=self.facts["inertial"], device=device, cache=cache
        )
        sampler.dropout[self._revealing] = max(self.sampling.dropout, REVEALING_DROPOUT)
        given = torch.from_numpy(sampler.present)
        if labelled and not training:  # no score falls back on them, not even an ablation's
            sampler.present[:, self._revealing] = False
        elif not training and not torch.equal(withhold(given, self._revealing), given):
            warnings.warn(self._withheld(), stacklevel=2)
        if labelled and sampler.video is not None and sampler.present[:, (rgb := self.modalities.index("rgb"))].any():
            sampler.present[list(self._damaged_videos(clips, sampler)), rgb] = False
        frozen = {
            modality: FrozenFeatures(modality, model.backbones[modality], clips, sampler, cache, self._about(modality))
            for modality in self.modalities
            if modality in model.frozen
        }
        feed = MultimodalFeed(sampler, frozen, training=training)
        if training and isinstance(clips, Dataset):
            feed.prepare(np.concatenate([own for side, own in clips.splits.items() if side != "test"]))
        return feed

    def logits(self, model: nn.Module, inputs: Inputs) -> Tensor:
        if any(self._revealing):
            inputs = inputs | {"mask": withhold(inputs["mask"], self._revealing)}
        return model(**self._arguments(inputs))[0]

    def loss(self, model: nn.Module, inputs: Inputs, labels: Tensor, criterion: Criterion) -> tuple[Tensor, Tensor]:
        votes, similarity = model(**self._arguments(inputs), votes=True)
        mask = inputs["mask"]
        network = cast(UCFFormer, model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model)
        targets = labels[:, None].where(network.voters(mask), IGNORED_LABEL)
        loss = votes.shape[1] * criterion(votes.flatten(0, 1), targets.flatten())
        if similarity.shape[1]:
            paired = mask[:, :1] & mask[:, 1:]
            loss = loss + self.recipe.model.contrastive_weight * ops.contrastive_loss(similarity, paired)
        return loss, network.mean_vote(votes.detach(), mask)

    def ablations(self) -> dict[str, Callable[[Inputs], Inputs]]:
        modalities = self.modalities if len(self.modalities) > 1 else ()
        return {f"without {modality}": partial(_without, index) for index, modality in enumerate(modalities)}

    def features(self, model: nn.Module, inputs: Inputs) -> dict[str, Tensor]:
        assert isinstance(model, UCFFormer)
        tokens, mask = model.embed(**self._arguments(inputs))
        encoded = model.encoder(tokens, mask)
        per_modality = encoded.mean(2).where(inputs["mask"][..., None], torch.nan)
        return {"clip": model.fuse(encoded, mask)[0], **dict(zip(self.modalities, per_modality.unbind(1), strict=True))}

    def example_inputs(self, batch: int) -> Inputs:
        return deployment.example_inputs(self.modalities, self.sampling, self.format, batch)

    def plain_inputs(self) -> dict[str, partial[np.ndarray]]:
        return deployment.plain_inputs(self.modalities, self.sampling, self.facts["inertial"])

    def preprocessing(self) -> str:
        steps = deployment.preprocessing(self.modalities, self.sampling, self.format, self.facts["inertial"])
        return f"{self._withheld()} This model withholds it by itself.\n\n{steps}" if any(self._revealing) else steps

    def _withheld(self) -> str:
        names = " or ".join(self.facts["revealing"])
        return (
            f"Having {names} gives away a training clip's class, so it is withheld from every score, and from the "
            "prediction of any clip that has another modality. To use it, train with data.complete_only=true."
        )

    def _arguments(self, inputs: Inputs) -> dict[str, Any]:
        def each(suffix: str) -> Inputs:
            return {modality: inputs[modality + suffix] for modality in self.modalities if modality + suffix in inputs}

        return {"inputs": each(""), "mask": inputs["mask"], "rows": each(ROWS), "features": each(FEATURES)}

    def _backbone(self, modality: str, *, pretrained: bool) -> nn.Module:
        settings = getattr(self.recipe.model, modality)
        if modality == "rgb":
            weights = settings.weights if pretrained else "random"
            return ResNet(settings.architecture, temporal_shift=settings.temporal_shift, weights=weights)
        if modality == "skeleton":
            return self._skeleton_backbone()
        return self._inertial_backbone()

    def _inertial_backbone(self) -> nn.Module:
        settings, windows = self.recipe.model.inertial, self.recipe.input.inertial
        sizes, recurrent = (settings.filters, settings.hidden), settings.architecture == "deepconvlstm"
        shortest = DeepConvLSTM.shortest_window(settings.classic) if recurrent else SHORTEST_WINDOW
        if windows.window < shortest:
            raise InputError(f"'input.inertial.window' must be at least {shortest} for this backbone's convolutions")
        if not recurrent:
            return SignalNet(self.format.inertial_channels, *sizes, overview=windows.overview)
        if windows.overview:
            raise InputError("deepconvlstm reads no overview: set input.inertial.overview=0")
        return DeepConvLSTM(self.format.inertial_channels, *sizes, classic=settings.classic)

    def _skeleton_backbone(self) -> nn.Module:
        settings, dim = self.recipe.model.skeleton, self.recipe.model.dim
        try:
            if settings.architecture not in BACKBONES:
                return PerWindow(skeleton_model(settings.architecture).build(dim, self.format, settings.options), dim)
            options = {"widths": settings.widths, "bones_and_motion": settings.bones_and_motion}
            options["in_channels"] = len(self.format.channels)
            if settings.architecture == "stgcn":
                return STGCN(self.format.body, keep_joints=settings.keep_joints, **options)
            options |= {"keep_parts": settings.keep_joints, "joint_embedding": True, "mag": False}
            options |= {key: getattr(settings, key) for key in MAFORMER_KEYS}
            options["confidence"] = "c" in self.format.channels
            return MAFormerBackbone(self.format.body, self.sampling.steps, **options)
        except ValueError as error:
            raise InputError(f"[model.skeleton] does not suit {settings.architecture}: {error}") from error

    @cached_property
    def cache(self) -> BoundedCache:
        needed = "rgb" in self.modalities or any(getattr(self.recipe.model, m).frozen for m in self.modalities)
        return frame_cache(self.recipe.input.cache_gigabytes if needed and self.recipe.data.cache else 0)

    def _about(self, modality: str) -> str:
        """All that a backbone's features depend on, besides its weights and the clip."""
        settings = (getattr(self.sampling, modality), getattr(self.recipe.model, modality))
        form = {
            "skeleton": (self.format.layout, self.format.channels, self.format.persons),
            "inertial": self.facts["inertial"],
        }
        return repr((self.sampling.steps, *settings, form.get(modality)))

    def _damaged_videos(self, clips: Clips, sampler: MultimodalSampler) -> dict[int, str]:
        if sampler.video is not None and self._checked_videos[0] is not clips.videos:
            self._checked_videos = clips.videos, sampler.video.find_damaged()
        damaged = self._checked_videos[1]
        if damaged and not self.recipe.data.skip_damaged:
            causes = "; ".join(dict.fromkeys(damaged.values()))
            raise InputError(f"{causes}. Set data.skip_damaged=true to treat damaged videos as absent")
        return damaged


def _without(index: int, inputs: Inputs) -> Inputs:
    mask = inputs["mask"].clone()
    mask[:, index] = False
    return inputs | {"mask": mask}
