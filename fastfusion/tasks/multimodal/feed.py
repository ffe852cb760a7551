"""Gives the loop multimodal batches, with the features of frozen backbones in place of their inputs."""

import hashlib
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from fastfusion.backend import use_backend
from fastfusion.data import Clips
from fastfusion.data.loading.progress import tracked
from fastfusion.data.sampling.frame_cache import BoundedCache
from fastfusion.data.sampling.multimodal import MultimodalSampler
from fastfusion.data.sampling.video import identify
from fastfusion.runtime.graphs import to_device
from fastfusion.runtime.hardware import arithmetic
from fastfusion.tasks.base import Draw, Inputs

FEATURES = "_features"
ROWS = "_rows"


@dataclass
class FrozenFeatures:
    """One backbone's output for each clip, without augmentation, computed on first use.

    The features stay in memory, and in `cache` for later runs. Each clip is computed alone and in float32, so that
    its features never depend on a batch or on the run's precision. `about` names the settings that they do depend on.
    """

    modality: str
    backbone: nn.Module
    clips: Clips
    sampler: MultimodalSampler
    cache: BoundedCache
    about: str
    _known: dict[int, bytes] = field(default_factory=dict)

    def prepare(self, indices: np.ndarray) -> None:
        present = self.sampler.present[indices, self.sampler.modalities.index(self.modality)]
        lacking = sorted(set(indices[present].tolist()) - self._known.keys())
        for clip in tracked(lacking, len(lacking), f"Computing {self.modality} features"):
            self._known[clip] = self._stored(clip)

    def batch(self, indices: np.ndarray, present: np.ndarray) -> Tensor:
        features = np.zeros(
            (len(indices), self.sampler.sampling.steps, cast(int, self.backbone.out_features)), np.float32
        )
        for row in np.flatnonzero(present):
            if (clip := int(indices[row])) not in self._known:
                self._known[clip] = self._stored(clip)
            features[row] = np.frombuffer(self._known[clip], np.float32).reshape(features.shape[1:])
        return torch.from_numpy(features)

    def _stored(self, clip: int) -> bytes:
        if not self.cache.limit:
            return self._compute(clip)
        if self.modality == "rgb" and self.clips.videos and (video := self.clips.videos[clip]):
            content = identify(video)
        else:
            array = getattr(self.clips, self.modality)[clip]
            content = f"{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
        return self.cache.get(f"features 1 {self._identity} {content}", lambda: self._compute(clip))

    @cached_property
    def _identity(self) -> str:
        digest = hashlib.sha256(f"{self.about} {self.sampler.device.type}".encode())
        for tensor in self.backbone.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()

    def _compute(self, clip: int) -> bytes:
        others = [modality for modality in self.sampler.modalities if modality != self.modality]
        device = self.sampler.device
        batch = self.sampler.assemble(to_device(self.sampler.fetch([clip], skip=others), device))
        # Stored features outlive the run, and its check of the kernels does not reach them.
        plainly = use_backend("reference") if device.type == "cuda" else nullcontext()
        with torch.no_grad(), arithmetic(device, torch.float32), plainly:
            return self.backbone(batch.inputs[self.modality]).cpu().numpy().tobytes()


class MultimodalFeed:
    """Its inputs are "mask", and for each modality its data, its data and `ROWS`, or its `FEATURES`."""

    def __init__(self, sampler: MultimodalSampler, frozen: Mapping[str, FrozenFeatures], *, training: bool) -> None:
        self.sampler, self.frozen, self.training = sampler, frozen, training

    def prepare(self, clips: np.ndarray) -> None:
        """Computes these clips' frozen features now, under a progress bar, and not unseen within their batches."""
        for features in self.frozen.values():
            features.prepare(clips)

    def fetch(self, clips: np.ndarray, draw: Draw) -> Inputs:
        fetched = self.sampler.fetch(clips, draw if self.training else None, skip=self.frozen)
        for modality, features in self.frozen.items():
            present = fetched["mask"].numpy()[:, self.sampler.modalities.index(modality)]
            fetched[modality + FEATURES] = features.batch(clips, present)
        return fetched

    def assemble(self, fetched: Inputs) -> Inputs:
        inputs, mask, rows = self.sampler.assemble(fetched)
        features = {modality + FEATURES: fetched[modality + FEATURES] for modality in self.frozen}
        return {**inputs, **features, **{modality + ROWS: r for modality, r in rows.items()}, "mask": mask}
