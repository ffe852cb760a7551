"""Batches of several modalities, cut at the same relative times in each clip."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastfusion.data.core.options import MODALITIES
from fastfusion.data.loading.dataset import Clips
from fastfusion.data.sampling.frame_cache import BoundedCache, frame_cache
from fastfusion.data.sampling.inertial import InertialSampler
from fastfusion.data.sampling.native import uniform, window_times
from fastfusion.data.sampling.settings import MultimodalSampling
from fastfusion.data.sampling.skeleton import SkeletonSampler
from fastfusion.data.sampling.video import VideoSampler, crop
from fastfusion.errors import InputError

Key = tuple[int, int, int]
"""The seed, the epoch and the position of the batch's first clip in it."""


class MultimodalBatch(NamedTuple):
    """The arguments of `UCFFormer`: `model(*batch)`."""

    inputs: dict[str, Tensor]
    mask: Tensor
    rows: dict[str, Tensor]


class MultimodalSampler:
    """Turns clip indices into a batch. With a key it augments, and each clip's randomness depends on the key and its
    row alone. A call is `fetch`, on the host, and then `assemble`, which a CUDA graph can capture.

    Only the clips that have video get frames, padded to a power of two so that batches take few shapes.

    Args:
        modalities: the columns of the mask. One that `clips` lacks is absent from every clip.
        statistics: the inertial channels' mean and deviation, from the training clips alone.
        cache: for video frames. The default keeps up to 32 GB in the user's cache folder.
    """

    def __init__(
        self,
        clips: Clips,
        modalities: Sequence[str],
        sampling: MultimodalSampling | None = None,
        *,
        statistics: Sequence[Sequence[float] | np.ndarray] | None = None,
        device: torch.device | str = "cpu",
        cache: BoundedCache | None = None,
    ) -> None:
        if not modalities or len(set(modalities)) < len(modalities) or not set(modalities) <= set(MODALITIES):
            raise InputError(f"modalities must be one or more of {', '.join(MODALITIES)}, not {list(modalities)}")
        self.modalities, self.device = tuple(modalities), torch.device(device)
        self.sampling = sampling = sampling or MultimodalSampling()
        self.present = np.stack([clips.has(modality) for modality in modalities], 1)
        """bool [clips,N]. Clear an element to treat that modality of that clip as absent."""
        self.dropout = np.full(len(modalities), sampling.dropout)
        """Each modality's chance of being dropped in training."""
        held = [modality for modality, column in zip(modalities, self.present.T, strict=True) if column.any()]
        self._windows: dict[str, SkeletonSampler | InertialSampler] = {}
        if "skeleton" in held:
            self._windows["skeleton"] = SkeletonSampler(clips, sampling.skeleton, device=device)
        if "inertial" in held:
            if statistics is None:
                raise ValueError("inertial data needs statistics: clips.inertial.channel_statistics(training clips)")
            mean, deviation = statistics
            changes = {name: getattr(sampling.inertial, name) for name in ("rotation", "scale", "noise")}
            self._windows["inertial"] = InertialSampler(clips, mean, deviation, **changes, device=device)
        self.video = None
        if "rgb" in held and clips.videos is not None:
            self.video = VideoSampler(clips.videos, sampling.rgb, sampling.steps, cache or frame_cache())

    def __call__(self, indices: Sequence[int] | np.ndarray, key: Key | None = None) -> MultimodalBatch:
        return self.assemble(
            {name: t.to(self.device, non_blocking=True) for name, t in self.fetch(indices, key).items()}
        )

    def fetch(
        self, indices: Sequence[int] | np.ndarray, key: Key | None = None, *, skip: Collection[str] = ()
    ) -> dict[str, Tensor]:
        """The host's half, which never waits for the GPU. Modalities in `skip` enter the mask, but are not read."""
        indices = np.asarray(indices, np.int64)
        mask, crop_draws = self.present[indices], None
        times = {"times": window_times(len(indices), self.sampling.steps, key if self.sampling.jitter else None)}
        if overview := self.sampling.inertial.overview * ("inertial" in self._windows):
            times["overview_times"] = window_times(len(indices), self.sampling.steps * overview)
        if key is not None:
            draws = uniform(len(indices), 5 + 2 * len(self.modalities), key).numpy()
            crop_draws, trim_draws, chance, priority = np.split(draws, [3, 5, 5 + len(self.modalities)], axis=1)
            mask = self._drop(mask, chance, priority)
            times = {name: self._trim(untrimmed, trim_draws) for name, untrimmed in times.items()}
        fetched = {"mask": torch.from_numpy(mask), **times}
        if key is not None:
            fetched["key"] = torch.tensor(key)
        for modality, sampler in self._windows.items():
            if modality in skip:
                continue
            if sampler.capturable:
                fetched[f"{modality}_clips"] = torch.from_numpy(indices)
            else:
                fetched[modality] = self._cut(modality, indices, times, key)
        if self.video is not None and "rgb" not in skip:
            present = mask[:, self.modalities.index("rgb")]
            count = min(1 << (int(present.sum()) - 1).bit_length(), len(indices)) if present.any() else 0
            # A batch must give the model some input, even if it is all padding.
            if count := count or int(not self._windows and not skip):
                rows = np.argsort(~present, kind="stable")[:count]
                clips = [int(indices[row]) if present[row] else None for row in rows]
                centres = times["times"].numpy()[rows]
                fetched["rgb"] = self.video.frames(clips, centres, pinned=self.device.type == "cuda")
                fetched["rgb_crops"] = self.video.crops(count, None if crop_draws is None else crop_draws[rows])
                fetched["rgb_rows"] = torch.from_numpy(rows)
        return fetched

    def assemble(self, fetched: Mapping[str, Tensor]) -> MultimodalBatch:
        """The device's half: it takes the result of `fetch`, moved to the device."""
        inputs = {}
        for modality in self._windows:
            if modality in fetched:
                inputs[modality] = fetched[modality]
            elif (indices := fetched.get(f"{modality}_clips")) is not None:
                inputs[modality] = self._cut(modality, indices, fetched, fetched.get("key"))
        if "rgb" not in fetched:
            return MultimodalBatch(inputs, fetched["mask"], {})
        inputs["rgb"] = crop(fetched["rgb"], fetched["rgb_crops"])
        return MultimodalBatch(inputs, fetched["mask"], {"rgb": fetched["rgb_rows"]})

    def _cut(
        self, modality: str, indices: np.ndarray | Tensor, times: Mapping[str, Tensor], key: Key | Tensor | None
    ) -> Tensor:
        settings, sampler = getattr(self.sampling, modality), self._windows[modality]
        windows = sampler.windows(indices, times["times"], window=settings.window, stride=settings.stride, key=key)
        if modality != "inertial" or not settings.overview:
            return windows
        overview = sampler.windows(indices, times["overview_times"], window=1, key=key)
        return torch.cat([windows, overview.unflatten(1, (self.sampling.steps, -1)).flatten(2, 3)], 2)

    def _trim(self, times: Tensor, draws: np.ndarray) -> Tensor:
        start, end = np.split((2 * draws - 1) * self.sampling.trim + (0, 1), 2, axis=1)
        return torch.from_numpy((start + times.numpy() * (end - start)).clip(0, 1 - 1e-6).astype(np.float32))

    def _drop(self, present: np.ndarray, chance: np.ndarray, priority: np.ndarray) -> np.ndarray:
        kept = present & (chance >= self.dropout)
        emptied = np.flatnonzero(present.any(1) & ~kept.any(1))
        kept[emptied, np.where(present, priority, -1)[emptied].argmax(1)] = True
        return kept
