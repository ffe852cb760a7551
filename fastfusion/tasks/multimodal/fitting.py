"""A recipe's sampling, fitted to the lengths and the channels of the training clips."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fastfusion.data.sampling.settings import InertialWindows
from fastfusion.tasks.multimodal.settings import InputSettings

LONGEST_WINDOW = 256  # samples; it bounds the cost of a long clip
LARGEST_SHIFT = 0.75  # standard deviations


def fitted(
    sampling: InputSettings, lengths: Mapping[str, int], statistics: Sequence[Sequence[float]] | None, *, grow: bool
) -> InputSettings:
    """`lengths` has each modality's median. With `grow`, a sensor's windows lengthen before their stride widens."""
    for modality, length in lengths.items() if sampling.cover_clips else ():
        windows, share = getattr(sampling, modality), length / sampling.steps
        if grow and modality == "inertial":
            needed = math.ceil(share / windows.stride)
            windows = replace(windows, window=max(windows.window, min(needed, LONGEST_WINDOW)))
        windows = replace(windows, stride=max(windows.stride, math.ceil(share / windows.window)))
        sampling = replace(sampling, **{modality: windows})
    if sampling.limit_augmentation and statistics:
        sampling = replace(sampling, inertial=_limited(sampling.inertial, *np.array(statistics)))
    return sampling


def _limited(windows: InertialWindows, mean: np.ndarray, deviation: np.ndarray) -> InertialWindows:
    """Gains and turns act on raw values, so they would drown a channel that varies little beside its own size, such
    as air pressure, or beside that of a neighbour in another unit."""
    size = np.hypot(mean, deviation)
    scale, rotation = LARGEST_SHIFT * (deviation / size).min(), 0.0
    if len(size) % 3 == 0:
        rotation = LARGEST_SHIFT * (deviation.reshape(-1, 3).min(1) / size.reshape(-1, 3).max(1)).min()
    return replace(windows, scale=min(windows.scale, float(scale)), rotation=min(windows.rotation, float(rotation)))
