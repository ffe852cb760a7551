"""Clips as the equally long series that a time-series classifier takes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastfusion.data import Dataset
from fastfusion.data.sampling.plain import skeleton_frames

LENGTHS = (32, 64, 128, 256, 512)


class Preparation(NamedTuple):
    """`follow` centres a skeleton in each frame, and not only in its first."""

    length: int
    follow: bool = False


def preparations(dataset: Dataset, modalities: Sequence[str]) -> Iterator[Preparation]:
    """Those worth trying: a length of over twice the clips' own only repeats what a shorter one holds."""
    train = dataset.splits["train"]
    typical = max(np.median(getattr(dataset, modality).frames[train]) for modality in modalities)
    for length in (length for length in LENGTHS if length <= max(2 * typical, LENGTHS[0])):
        for follow in (False, True) if "skeleton" in modalities else (False,):
            yield Preparation(length, follow)


def as_series(dataset: Dataset, modalities: Sequence[str], clips: np.ndarray, how: Preparation) -> np.ndarray:
    """float32 [clips,channels,length], centred and scaled. An absent modality is zero."""
    parts = [_PARTS[modality](dataset, clips, how) for modality in modalities]
    return np.concatenate(parts, 1, dtype=np.float32)


def _skeletons(dataset: Dataset, clips: np.ndarray, how: Preparation) -> np.ndarray:
    assert dataset.skeleton is not None
    form = dataset.format
    poses = np.zeros((len(clips), form.axes, how.length, form.body.joints, form.persons), np.float32)
    settings = {"frame_sampling": "crop", "stream": "joint", "normalise": "centre"}
    for row in np.flatnonzero(dataset.has("skeleton")[clips]):
        clip = dataset.skeleton[clips[row]]
        poses[row] = skeleton_frames(clip, form, frames=how.length, views=1, **settings)[: form.axes]
    relative = poses - poses[:, :, :, list(form.body.centre), :1].mean(3, keepdims=True)
    relative *= poses.any((1, 3), keepdims=True)
    size = relative[..., :1].std((1, 2, 3), keepdims=True)
    scaled = (relative if how.follow else poses) / np.where(size > 0, size, 1)
    return np.moveaxis(scaled, 2, -1).reshape(len(clips), -1, how.length)


def _sensors(dataset: Dataset, clips: np.ndarray, how: Preparation) -> np.ndarray:
    """Standardised over the training clips, since a clip's own statistics would erase gravity and amplitude."""
    assert dataset.inertial is not None
    mean, deviation = dataset.inertial.channel_statistics(dataset.splits["train"])
    series = np.zeros((len(clips), dataset.inertial.channels, how.length), np.float32)
    for row in np.flatnonzero(dataset.has("inertial")[clips]):
        samples = (dataset.inertial[clips[row]][0, :, 0] - mean) / deviation
        places = np.linspace(0, len(samples) - 1, how.length)
        series[row] = [np.interp(places, np.arange(len(samples)), channel) for channel in samples.T]
    return series


_PARTS = {"skeleton": _skeletons, "inertial": _sensors}
