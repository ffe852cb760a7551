"""From a raw recording to a stored clip. Training and prediction both come through here."""

import re
from collections import Counter

import numpy as np

from fastfusion.data.cleaning.actors import Body, find_bodies, points_down
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.recording import NoBodyError, Recording
from fastfusion.errors import InputError
from fastfusion.layouts import BUILT_IN, Layout

BODY_SIZE = 0.5  # the RMS distance of a standing adult's joints from their mean, in metres
_LARGEST_VALUE = 1e9
_STANDARD_SENSOR = re.compile("(acc|gyro|mag) [xyz]")


def fit_skeleton(recording: Recording, clip_format: ClipFormat) -> Recording:
    """The recording with the format's channels. Refuses one with other joints."""
    layout, joints = clip_format.layout, recording.values.shape[2]
    if layout is None:
        raise InputError(f"{recording.origin}: is a skeleton, and the format in use has none")
    if joints != layout.joints:
        raise InputError(f"{recording.origin}: has {joints} joints, but the layout {layout.name} has {layout.joints}")
    if recording.layout not in (None, layout) and layout.name in BUILT_IN:
        raise InputError(f"{recording.origin}: names the joints of another layout than {layout.name}")
    return recording.with_channels(clip_format.channels)


def clean_skeleton(recording: Recording, clip_format: ClipFormat, anomalies: Counter[str]) -> np.ndarray:
    """float32 [P,T,V,C], all finite, with zeros where a body is absent. Adds what it mends to `anomalies`."""
    unnamed, recording = recording.channels is None, fit_skeleton(recording, clip_format)
    assert clip_format.layout
    threshold, persons = clip_format.confidence_threshold, clip_format.persons
    if unnamed and clip_format.channels in ("xyz", "xyc"):
        _check_third_channel(recording, clip_format)
    bodies, bystanders = find_bodies(recording, threshold, persons, rank=clip_format.rank_bodies)
    if not bodies:
        raise NoBodyError(f"{recording.origin}: no body is seen in any frame")

    # Empty frames at the end are padding. Earlier ones are filled in, which keeps the other modalities in step.
    nobody = np.ones(max(body.frames[-1] for body in bodies) + 1, bool)
    for body in bodies:
        nobody[body.frames] = False
    clip = np.zeros((len(bodies), len(nobody), *bodies[0].poses.shape[1:]), np.float32)
    for person, body in enumerate(bodies):
        clip[person, body.frames] = body.poses
        extra_frames = np.flatnonzero(nobody) if person == 0 else np.empty(0, int)
        if len(extra_frames) or body.missing.any():
            _fill(clip[person], body, extra_frames, clip_format.layout)
        anomalies["missing_joints"] += int(body.missing.sum())
    anomalies["empty_frames"] += int(nobody.sum())
    anomalies["bystanders"] += bystanders
    _check_magnitude(recording, clip)

    _normalise(recording.origin, clip, bodies[0], clip_format, anomalies)
    return clip


def looks_like_scores(values: np.ndarray) -> bool:
    """Whether the last of three channels could be confidence."""
    points = values.reshape(-1, 3)
    points = points[np.isfinite(points).all(1) & (points[:, 2] != -1) & points.any(1)]
    if not len(points):
        return False
    # Scores stray a little from [0, 1], and some tools write percentages beside pixels.
    low, high = np.quantile(points[:, 2].astype(np.float64), [0.05, 0.95])
    in_pixels = points[:, :2].max() > 100 and (points[:, :2] >= 0).mean() > 0.9
    return bool(low >= -0.02 and high <= (100 if in_pixels else 1.5))


def _check_third_channel(recording: Recording, clip_format: ClipFormat) -> None:
    """Catches depth given for confidence, and the reverse, where the values leave no doubt."""
    points = recording.values.reshape(-1, 3)
    points = points[np.isfinite(points).all(1) & points.any(1) & (points != -1).any(1)].astype(np.float64)
    if not len(points):
        return
    third, full = points[:, 2], clip_format.full_confidence
    if clip_format.channels == "xyc":
        if ((third > 5 * full) | ((third < -0.1 * full) & (third != -1))).mean() > 0.2:
            raise InputError(f"{recording.origin}: the third channel must be confidence, from 0 to {full:g}")
    elif not clip_format.shallow_depth and np.abs(third - 0.7).max() <= 0.8 and points[:, :2].std(0).max() > 10:
        raise InputError(f"{recording.origin}: the third channel must be depth, but looks like confidence")


def _normalise(origin: str, clip: np.ndarray, actor: Body, clip_format: ClipFormat, anomalies: Counter[str]) -> None:
    """In place: y up, true proportions, about metres, and confidence up to 1."""
    assert clip_format.layout
    coordinates, glimpses = clip[..., : clip_format.axes], actor[:: len(actor.frames) // 8 + 1]
    clip[..., clip_format.axes :] /= clip_format.full_confidence
    if clip_format.image_size:
        if glimpses.size > 5:
            raise InputError(f"{origin}: is not in shares of the image's sides, so data.image_size does not apply")
        width, height = clip_format.image_size
        coordinates *= np.array([width, height, width][: clip_format.axes], np.float32)
    if clip_format.y_down:
        coordinates[..., 1] = 0 - coordinates[..., 1]
    anomalies["upside_down_clips"] += points_down(glimpses.upward(clip_format.layout) * (1 - 2 * clip_format.y_down))
    in_metres = not clip_format.rescale and clip_format.channels == "xyz"
    other_unit = in_metres and not BODY_SIZE / 20 < glimpses.size < BODY_SIZE * 20
    if clip_format.rescale or other_unit:
        size = np.sqrt(coordinates[0, actor.frames].var(1, dtype=np.float64).sum(-1).mean())
        if not size > 1e-9:
            raise NoBodyError(f"{origin}: no body is seen in any frame, only a single point")
        coordinates *= BODY_SIZE / size
        anomalies["clips_not_in_metres"] += other_unit


def _fill(poses: np.ndarray, body: Body, extra_frames: np.ndarray, layout: Layout) -> None:
    """Interpolates missing joints over time, in place, and gives them a confidence of 0."""
    frames = np.concatenate([body.frames, extra_frames])
    missing = np.concatenate([body.missing, np.ones((len(extra_frames), layout.joints), bool)])
    ever_seen: np.ndarray = np.logical_not(missing.all(0))
    for joint in np.flatnonzero(missing.any(0)):
        gaps, known = frames[missing[:, joint]], frames[~missing[:, joint]]
        poses[gaps, joint] = 0
        for axis in range(body.axes if len(known) else 0):
            poses[gaps, joint, axis] = np.interp(gaps, known, poses[known, joint, axis])
    for joint in np.flatnonzero(~ever_seen):
        ancestor = int(joint)
        for _ in range(layout.joints):
            ancestor = ancestor if ever_seen[ancestor] else layout.parents[ancestor]
        stand_ins = [ancestor] if ever_seen[ancestor] else ever_seen
        poses[frames, joint, : body.axes] = poses[frames][:, stand_ins, : body.axes].mean(1)


def fit_inertial(recording: Recording, clip_format: ClipFormat) -> np.ndarray:
    """A copy [T,C], with named channels in the format's order. Refuses a recording of other sensors."""
    samples, held, wanted = recording.values[0, :, 0], recording.sensors, clip_format.sensors
    if held and set(held) == set(wanted):
        return samples[:, [held.index(name) for name in wanted]]
    if held and wanted and all(_STANDARD_SENSOR.fullmatch(name) for name in held + wanted):
        raise InputError(f"{recording.origin}: has the channels {', '.join(held)}, but {', '.join(wanted)} are needed")
    if (channels := samples.shape[1]) != clip_format.inertial_channels:
        raise InputError(
            f"{recording.origin}: has {channels} sensor channels, but {clip_format.inertial_channels} are needed"
        )
    return samples.copy()


def clean_inertial(recording: Recording, clip_format: ClipFormat, anomalies: Counter[str]) -> np.ndarray:
    """float32 [1,T,1,C], with missing samples interpolated."""
    samples = fit_inertial(recording, clip_format)
    known = np.isfinite(samples)
    if known.mean() < 0.5:
        raise InputError(f"{recording.origin}: most samples are missing; is there a pause, or a stale timestamp?")
    for channel in np.flatnonzero(~known.all(0)):
        rows = np.flatnonzero(known[:, channel])
        if not len(rows):
            raise InputError(f"{recording.origin}: sensor channel {channel + 1} has no values")
        samples[:, channel] = np.interp(np.arange(len(samples)), rows, samples[rows, channel])
    anomalies["missing_samples"] += int((~known).sum())
    _check_magnitude(recording, samples)
    return samples[None, :, None]


def _check_magnitude(recording: Recording, values: np.ndarray) -> None:
    if (largest := np.abs(values).max()) > _LARGEST_VALUE:
        raise InputError(f"{recording.origin}: {largest:.3g} is too large for a measurement; is it a timestamp?")
