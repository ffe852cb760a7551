"""Finding the actors among the bodies that a pose estimator reports."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastfusion.data.recording import Recording

_LONGEST_GAP = 30  # frames for which a tracker may lose a body
_STILL_WEIGHT = 0.03  # so that a large, motionless body still outranks a distant passer-by


def missing_joints(values: np.ndarray, channels: str, min_confidence: float) -> np.ndarray:
    """bool [P,T,V]: joints written as NaN, at 0 or −1 on every axis, or with a low confidence."""
    planes = np.ascontiguousarray(np.moveaxis(values, -1, 0))
    coordinates = planes[: len(channels.removesuffix("c"))]
    missing = ~np.isfinite(planes).all(0) | (coordinates == -1).all(0)
    if channels.endswith("c"):
        missing |= planes[-1] < min_confidence
    at_origin = (coordinates == 0).all(0)
    if at_origin.any():
        # In data that is centred on the body, one joint really is at the origin.
        lone = at_origin.sum(-1) == 1
        poses = np.where(missing[lone], 0, coordinates[:, lone]).astype(np.float64)
        middle = poses.mean(-1, keepdims=True)
        others = np.where(at_origin[lone] | missing[lone], 0, np.square(poses - middle).sum(0))
        centred = (poses < 0).any((0, 2)) & (np.square(middle).sum(0)[:, 0] <= others.max(-1))
        at_origin[lone] &= ~centred[:, None]
    return missing | at_origin


@dataclass(eq=False)
class Body:
    """One body, in the frames where it is seen."""

    frames: np.ndarray
    poses: np.ndarray
    missing: np.ndarray
    axes: int

    @cached_property
    def points(self) -> np.ma.MaskedArray:
        hidden = np.repeat(self.missing[..., None], self.axes, -1)
        return np.ma.masked_array(np.where(hidden, 0, self.poses[..., : self.axes]).astype(np.float64), hidden)

    @cached_property
    def middles(self) -> np.ndarray:
        return np.asarray(self.points.mean(1))

    @cached_property
    def size(self) -> float:
        return float(np.sqrt(((self.points - self.middles[:, None]) ** 2).sum(-1).mean()))

    def prominence(self) -> float:
        """High for a body that stays long, looks large and moves its limbs. Merely crossing the image adds nothing."""
        articulation = np.sqrt((self.points - self.middles[:, None]).var(0).sum(-1).mean())
        return len(self.frames) * self.size * float(articulation + _STILL_WEIGHT * self.size)

    def distance_to_start_of(self, other: "Body") -> float:
        return float(np.linalg.norm(self.middles[-1] - other.middles[0]))


def find_bodies(recording: Recording, min_confidence: float, persons: int) -> tuple[list[Body], int]:
    """At most `persons` bodies, and how many more there were.

    Tracks come most prominent first. The bodies of an array keep their order, if they all fit.
    """
    assert recording.channels
    values, axes = recording.values, len(recording.channels.removesuffix("c"))
    missing = missing_joints(values, recording.channels, min_confidence)
    seen: np.ndarray = np.logical_not(missing.all(-1))
    if recording.tracks is None:
        places = [(np.array(place), np.flatnonzero(frames)) for place, frames in enumerate(seen)]
    else:
        frames, slots = np.nonzero(seen.T)
        order = np.argsort(recording.tracks[slots, frames], kind="stable")
        starts = np.flatnonzero(np.diff(recording.tracks[slots, frames][order])) + 1
        places = [(slots[rows], frames[rows]) for rows in np.split(order, starts)]
    bodies = [Body(place[1], values[place], missing[place], axes) for place in places if len(place[1])]
    if recording.tracks is not None:
        bodies = _rejoin(bodies)
    if len(bodies) > (persons if recording.tracks is None else 1):
        bodies.sort(key=Body.prominence, reverse=True)
    return bodies[:persons], len(bodies[persons:])


def _rejoin(tracks: list[Body]) -> list[Body]:
    """Joins each track to one that has just ended where it starts: trackers give a lost body a new ID."""
    chains: list[list[Body]] = []
    recent: list[list[Body]] = []
    for track in sorted(tracks, key=lambda body: body.frames[0]):
        recent = [chain for chain in recent if track.frames[0] - chain[-1].frames[-1] <= _LONGEST_GAP]
        ended = [chain for chain in recent if chain[-1].frames[-1] < track.frames[0]]
        nearest = min(ended, key=lambda chain: chain[-1].distance_to_start_of(track), default=None)
        if nearest and nearest[-1].distance_to_start_of(track) <= min(nearest[-1].size, track.size):
            nearest.append(track)
        else:
            chains.append([track])
            recent.append(chains[-1])
    return [
        Body(
            np.concatenate([track.frames for track in chain]),
            np.concatenate([track.poses for track in chain]),
            np.concatenate([track.missing for track in chain]),
            chain[0].axes,
        )
        for chain in chains
    ]
