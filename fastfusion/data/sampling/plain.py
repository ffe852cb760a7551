"""What the samplers do to one stored clip outside training, in plain NumPy, for the predictor that `export` writes.

Each function takes a clip [P,T,V,C] and its format, and returns that clip's part of a batch.
"""

from collections.abc import Sequence

import numpy as np

from fastfusion.data.core.clip_format import ClipFormat


def skeleton_frames(
    clip: np.ndarray, form: ClipFormat, *, frames: int, frame_sampling: str, stream: str, normalise: str, views: int
) -> np.ndarray:
    """[C,frames,V,P] as from `SkeletonSampler`, or [views,C,frames,V,P] if there are several views."""
    poses, count, places = _placed(clip, form, normalise), clip.shape[1], np.arange(frames)
    if frame_sampling == "crop":
        chosen = _resized(poses[count // 40 : count - count // 40], frames)
    elif frame_sampling == "random":
        chosen = poses[places * (count - 1) // max(frames - 1, 1)]
    else:
        halves = 2 * (places * views + np.arange(views)[:, None]) + 1
        chosen = poses[(halves if views > 1 else halves[0]) * count // (2 * views * frames)]
    return _as_stream(chosen, form, stream)


def skeleton_in_windows(
    clip: np.ndarray, form: ClipFormat, *, steps: int, window: int, stride: int, stream: str, normalise: str
) -> np.ndarray:
    """[steps,C,window,V,P], as from `SkeletonSampler.windows`."""
    return _as_stream(_placed(clip, form, normalise)[window_rows(clip.shape[1], steps, window, stride)], form, stream)


def inertial_in_windows(
    clip: np.ndarray,
    form: ClipFormat,
    *,
    steps: int,
    window: int,
    stride: int,
    overview: int,
    mean: Sequence[float],
    deviation: Sequence[float],
) -> np.ndarray:
    """[steps,window + overview,C], as from `MultimodalSampler`."""
    spread = window_rows(clip.shape[1], steps * overview, 1, 1).reshape(steps, overview)
    samples = clip[0, np.hstack([window_rows(clip.shape[1], steps, window, stride), spread]), 0]
    return (samples - np.array(mean, np.float32)) / np.array(deviation, np.float32)


def window_rows(count: int, steps: int, window: int, stride: int) -> np.ndarray:
    """[steps,window] of a clip's `count` rows. The centres are rounded in float32, as the extension rounds them."""
    centres = ((np.arange(steps, dtype=np.float32) + 0.5) / np.float32(steps) * np.float32(count)).astype(int)
    return (centres[:, None] + (np.arange(window) - window // 2) * stride).clip(0, count - 1)


def _placed(clip: np.ndarray, form: ClipFormat, normalise: str) -> np.ndarray:
    """[T,V,P,C], centred and perhaps scaled, with NaN for an absent person."""
    poses = np.zeros((form.persons, *clip.shape[1:]), np.float32)
    poses[: len(clip)] = clip[: form.persons]
    present, coordinates = poses.any((2, 3)), poses[..., : form.axes]
    if present.any():
        coordinates -= coordinates[present][0, list(form.body.centre)].mean(0)
        if normalise == "range":
            low, high = coordinates[present].min((0, 1)), coordinates[present].max((0, 1))
            coordinates[...] = (2 * coordinates - low - high) / np.where(high > low, high - low, np.inf)
    poses[~present] = np.nan
    return poses.transpose(1, 2, 0, 3)


def _resized(poses: np.ndarray, frames: int) -> np.ndarray:
    """Linearly. Where a person is absent from one of two frames, the nearer one decides."""
    before, rest = np.divmod(((2 * np.arange(frames) + 1) * len(poses) - frames).clip(0), 2 * frames)
    first, second = poses[before], poses[np.minimum(before + 1, len(poses) - 1)]
    share = (rest / (2 * frames)).astype(np.float32)[:, None, None, None]
    blend = first + (second - first) * share
    return np.where(np.isnan(blend), np.where(share < 0.5, first, second), blend)


def _as_stream(poses: np.ndarray, form: ClipFormat, stream: str) -> np.ndarray:
    """[...,T,V,P,C] to [...,C,T,V,P]."""

    def difference(one: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.concatenate([(one - other)[..., : form.axes], (one + other)[..., form.axes :] / 2], -1)

    if "bone" in stream:
        poses = difference(poses, poses.take(form.body.parents, -3))
    if "motion" in stream:
        following = np.roll(poses, -1, -4)
        following[..., -1, :, :, :] = np.nan
        poses = difference(following, poses)
    return np.moveaxis(np.nan_to_num(poses), -1, -4)
