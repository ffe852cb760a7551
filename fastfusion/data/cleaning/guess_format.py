"""Working out the format of a user's own clips from a sample of them."""

import contextlib
import dataclasses
import statistics
from collections.abc import Collection, Iterator

import numpy as np

from fastfusion.data.cleaning.actors import find_bodies, points_down
from fastfusion.data.core.catalogue import Catalogue
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.limits import MAX_PERSONS
from fastfusion.data.core.options import LoadOptions
from fastfusion.data.core.recording import Recording
from fastfusion.errors import InputError
from fastfusion.layouts import BY_JOINT_COUNT, Layout

_SAMPLE_SIZE = 15


def settle_format(
    origin: object, catalogue: Catalogue, modalities: Collection[str], options: LoadOptions
) -> ClipFormat:
    """The options where they speak, and otherwise what most clips say, so that the odd file is the one blamed.

    `persons` is an upper bound until every clip has been read.
    """
    found = catalogue.format or ClipFormat()
    layout = options.resolved_layout()
    if found.layout and "skeleton" in modalities:
        joints, channels = found.layout.joints, found.channels
        if (layout and layout.joints != joints) or not set(options.channels or "") <= set(channels):
            raise InputError(
                f"{origin}: has {joints} joints and channels {channels}; check data.layout and data.channels"
            )
    if catalogue.format is None:
        if skeletons := list(_sample(catalogue, "skeleton", modalities)):
            found = _skeleton_format(origin, skeletons, layout, catalogue.persons, options)
        if signals := list(_sample(catalogue, "inertial", modalities)):
            width = statistics.mode(signal.values.shape[-1] for signal in signals)
            names = statistics.mode([signal.sensors for signal in signals if len(signal.sensors) == width] or [()])
            found = dataclasses.replace(found, inertial_channels=width, sensors=names)
    return dataclasses.replace(
        found,
        layout=(layout or found.layout) if "skeleton" in modalities else None,
        channels=options.channels or found.channels,
        persons=options.persons or found.persons,
        min_confidence=options.min_confidence,
        image_size=options.image_size,
        inertial_channels=found.inertial_channels if "inertial" in modalities else 0,
        inertial_rate=options.inertial_rate,
    )


def _sample(catalogue: Catalogue, modality: str, wanted: Collection[str]) -> Iterator[Recording]:
    """A readable clip from each of several stretches of the catalogue. Damaged ones are reported later."""
    entries = [entry for entry in catalogue.entries if modality in entry.modalities and modality in wanted]
    stretch = len(entries) // _SAMPLE_SIZE + 1
    for start in range(0, len(entries), stretch):
        for entry in entries[start : start + stretch]:
            with contextlib.suppress(InputError):
                yield getattr(entry.read([modality]), modality)
                break


def _skeleton_format(
    origin: object, sample: list[Recording], layout: Layout | None, persons: int | None, options: LoadOptions
) -> ClipFormat:
    joints, width = statistics.mode(recording.values.shape[2:] for recording in sample)
    sample = [recording for recording in sample if recording.values.shape[2:] == (joints, width)]
    layout = layout or statistics.mode([r.layout for r in sample if r.layout] or [BY_JOINT_COUNT.get(joints)])
    if layout is None:
        known = ", ".join(map(str, sorted(BY_JOINT_COUNT)))
        raise InputError(
            f"{sample[0].origin}: has {joints} joints, and the built-in layouts have {known}. "
            "Describe the skeleton in a TOML file, and name that in data.layout"
        )
    plain_arrays = not any(recording.channels or recording.tracks is not None for recording in sample)
    if plain_arrays and not options.channels and all(recording.values.shape[::3] == (3, 2) for recording in sample):
        raise InputError(
            f"{origin}: the arrays could be [3 axes, T, V, 2 persons] or [3 persons, T, V, 2 axes]. "
            "Save the first kind as [P,T,V,C]; for the second, set data.channels to xy"
        )
    named = [recording.channels for recording in sample if recording.channels]
    found = statistics.mode(named) if named else {2: "xy", 4: "xyzc"}.get(width)
    channels = options.channels or found
    doubtful = width == 3 and _looks_like_scores(np.concatenate([r.values.reshape(-1, 3) for r in sample]))
    if channels is None and doubtful:
        raise InputError(f"{origin}: the third channel could be depth or confidence. Set data.channels to xyz or xyc")
    channels = channels or "xyz"
    tracked = any(recording.tracks is not None for recording in sample)
    sample = list(_with_channels(sample, channels))
    scores = np.concatenate([[], *(recording.values[..., -1].ravel() for recording in sample)])
    full_confidence = 100.0 if channels.endswith("c") and (scores > 5).sum() > (scores > 0).sum() / 2 else 1.0
    threshold = options.min_confidence * full_confidence
    actors = [body for recording in sample for body in find_bodies(recording, threshold, 1, rank=True)[0]]
    upward = [vector for body in actors if joints == layout.joints and (vector := body.upward(layout)).any()]
    return ClipFormat(
        layout,
        channels,
        persons=persons or (1 if tracked else MAX_PERSONS),
        y_down=2 * sum(map(points_down, upward)) > sum(points_down(v) or points_down(-v) for v in upward),
        rescale=True,
        rank_bodies=True,
        full_confidence=full_confidence,
        shallow_depth=doubtful and channels == "xyz",
    )


def _with_channels(sample: list[Recording], channels: str) -> Iterator[Recording]:
    for recording in sample:
        with contextlib.suppress(InputError):
            yield recording.with_channels(channels)


def _looks_like_scores(points: np.ndarray) -> bool:
    """Whether the last channel of points [N,3] could be confidence."""
    points = points[np.isfinite(points).all(1) & (points[:, 2] != -1) & points.any(1)]
    if not len(points):
        return False
    # Scores stray a little from [0, 1], and some tools write percentages beside pixels.
    low, high = np.quantile(points[:, 2].astype(np.float64), [0.05, 0.95])
    in_pixels = points[:, :2].max() > 100 and (points[:, :2] >= 0).mean() > 0.9
    return bool(low >= -0.02 and high <= (100 if in_pixels else 1.5))
