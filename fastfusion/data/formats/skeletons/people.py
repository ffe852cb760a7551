"""From the people that a pose estimator saw in each frame to one recording."""

import dataclasses
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastfusion.data.core.recording import NoBodyError, Recording
from fastfusion.data.core.sources import Source
from fastfusion.data.formats.format import Hints
from fastfusion.data.formats.names import words
from fastfusion.data.formats.tables.frames import place_poses
from fastfusion.data.formats.tables.joint_columns import in_layout_order, spelled_out
from fastfusion.errors import InputError
from fastfusion.files import blaming


class Person(NamedTuple):
    """`pose` is [V,C]. `identity` is the tracker's, if one ran."""

    pose: np.ndarray
    identity: Hashable = None


def parse_json(source: Source) -> Any:
    with blaming(source, ValueError, what="not readable JSON"):
        return json.loads(source.read_bytes())


def person_of(keypoints: Any, identity: Any = None) -> Person:
    """From JSON's x, y, confidence, x... Trackers write an ID alone or in a list, and −1 for none."""
    values = np.array(keypoints, np.float64).ravel()
    if len(values) % 3:
        raise ValueError(f"{len(values)} values are not an x, a y and a confidence for each joint")
    identities = np.ravel(identity).tolist()
    return Person(values.reshape(-1, 3), identities[0] if len(identities) == 1 and identities != [-1] else None)


def gather(origin: str, frames: Mapping[int, Sequence[Person]], channels: str | None) -> Recording:
    """A frame that is skipped, or shows nobody, is a gap."""
    shapes = {person.pose.shape: frame for frame, people in frames.items() for person in people}
    if not shapes:
        raise NoBodyError(f"{origin}: no body is seen in any frame")
    if len(shapes) > 1:
        told = " and ".join(f"{list(shape)} in frame {frame}" for shape, frame in list(shapes.items())[:2])
        raise InputError(f"{origin}: the poses differ in shape: {told}")
    nobody = [Person(np.full(next(iter(shapes)), np.nan))]
    rows = [(frame, slot, person) for frame, people in frames.items() for slot, person in enumerate(people or nobody)]
    tracked = all(len({person.identity for person in people} - {None}) == len(people) for people in frames.values())
    tracks = np.unique([str(person.identity) if tracked else slot for _, slot, person in rows], return_inverse=True)[1]
    poses, numbers = np.stack([person.pose for *_, person in rows]), np.array([frame for frame, *_ in rows])
    recording = place_poses(origin, poses, numbers, None, tracks)
    return dataclasses.replace(
        recording, channels=channels, tracks=recording.tracks if tracked else _unswapped(recording.values)
    )


def _unswapped(values: np.ndarray) -> np.ndarray:
    """Tracks [P,T] that keep to one place in the list of people, and end wherever somebody else may have taken it.

    Cleaning joins the pieces by position, as it does when a tracker loses a body.
    """
    points = values[..., :2].astype(np.float64)
    seen = np.isfinite(points).all(-1, keepdims=True) & points.any(-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        middles = np.where(seen, points, 0).sum(2) / seen.sum(2)
    stays = np.zeros(values.shape[:2], bool)
    for place, own in enumerate(middles):
        ahead, behind = (
            np.nan_to_num(np.linalg.norm(steps, axis=-1), nan=np.inf).argmin(0)
            for steps in (middles[:, 1:] - own[:-1], middles[:, :-1] - own[1:])
        )
        stays[place, 1:] = (ahead == place) & (behind == place)
    return np.cumsum(~stays).reshape(stays.shape)


def with_joint_names(recording: Recording, names: Sequence[str], hints: Hints) -> Recording:
    """With the joints in the order of the layout that has these names, if any has."""
    own = [tuple(words(name)) for name in names]
    if len(own) != recording.values.shape[2]:
        raise InputError(f"{recording.origin}: names {len(own)} joints, but holds {recording.values.shape[2]}")
    order, layout = in_layout_order(recording.origin, own, hints.layout)
    if not layout:
        return dataclasses.replace(recording, joint_names=spelled_out(own))
    values = np.ascontiguousarray(recording.values[:, :, [own.index(name) for name in order]])
    return dataclasses.replace(recording, values=values, layout=layout, joint_names=layout.joint_names)
