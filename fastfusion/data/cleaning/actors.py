"""Finding the actors among the bodies that a pose estimator reports."""

import itertools
import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from fastfusion.data.cleaning.wild_joints import Known, wild_joints
from fastfusion.data.core.limits import MAX_BODIES
from fastfusion.data.core.recording import Recording
from fastfusion.layouts import Groups, Layout

_LONGEST_GAP, _BRIEF_GAP = 300, 30  # frames for which a tracker may lose a body
_FRAMES_TO_MOVE_OWN_SIZE = 10
_NOTHING = Known()
_STILL_WEIGHT = 0.03  # so that a large, motionless body still outranks a distant passer-by


def missing_joints(values: np.ndarray, channels: str, min_confidence: float) -> np.ndarray:
    """bool [P,T,V]: joints written as NaN, at 0 or −1 on every axis, or with a low confidence."""
    if "c" not in channels and np.isfinite(values).all() and not ((values == 0) | (values == -1)).any():
        return np.zeros(values.shape[:-1], bool)  # most clips
    planes = np.ascontiguousarray(values.transpose(3, 0, 1, 2))
    coordinates = planes[: len(channels.removesuffix("c"))]
    missing = ~np.isfinite(planes).all(0) | (coordinates == -1).all(0)
    if channels.endswith("c"):
        missing |= planes[-1] < min_confidence
    # Beside a confidence, x and y are in an image, and z says nothing about whether the joint was found.
    at_origin = (coordinates[: 2 if channels.endswith("c") else 3] == 0).all(0)
    if at_origin.any():
        # In data that is centred on the body, one joint really is at the origin.
        lone = at_origin.sum(-1) == 1
        poses = np.where(missing[lone], 0, coordinates[:, lone]).astype(np.float64)
        middle = poses.mean(-1, keepdims=True)
        others = np.where(at_origin[lone] | missing[lone], 0, np.square(poses - middle).sum(0))
        # One that never leaves it may lie outside the others, as the wrist of a fist does.
        fixed = (at_origin & (at_origin | missing).all(1, keepdims=True)).any(-1)[lone]
        signed = np.where(fixed, (poses < 0).any(), (poses < 0).any((0, 2)))
        centred = signed & (np.square(middle).sum(0)[:, 0] <= np.where(fixed, 4, 1) * others.max(-1))
        at_origin[lone] &= ~centred[:, None]
    return missing | at_origin


def size_of(points: np.ndarray) -> float:
    """The RMS distance of joints [T,V,axes] from their frame's mean."""
    points = points.astype(np.float64)
    offsets = points - np.einsum("tvc->tc", points)[:, None] / points.shape[1]
    return math.sqrt(np.vdot(offsets, offsets) / (len(points) * points.shape[1]))


@dataclass(eq=False)
class Body:
    """One body, in the frames where it is seen."""

    frames: np.ndarray
    poses: np.ndarray
    missing: np.ndarray
    axes: int

    def __getitem__(self, rows: slice | np.ndarray) -> "Body":
        return Body(self.frames[rows], self.poses[rows], self.missing[rows], self.axes)

    def where_seen(self) -> "Body | None":
        """Without the frames in which all joints are missing, or None if those are all."""
        body = self[np.any(~self.missing, axis=1)] if self.missing.any() else self
        return body if len(body.frames) else None

    @staticmethod
    def joined(pieces: list["Body"]) -> "Body":
        frames, poses, missing = zip(*((piece.frames, piece.poses, piece.missing) for piece in pieces), strict=True)
        return Body(np.concatenate(frames), np.concatenate(poses), np.concatenate(missing), pieces[0].axes)

    @cached_property
    def _seen(self) -> np.ndarray:
        return ~self.missing[..., None]

    @cached_property
    def _points(self) -> np.ndarray:
        """Zero where a joint is missing, so that sums skip it."""
        points = self.poses[..., : self.axes].astype(np.float64)
        points[self.missing] = 0
        return points

    @cached_property
    def middles(self) -> np.ndarray:
        return np.einsum("tvc->tc", self._points) / self._seen.sum(1)

    @cached_property
    def _offsets(self) -> np.ndarray:
        return (self._points - self.middles[:, None]) * self._seen

    @cached_property
    def size(self) -> float:
        """As `size_of`, for the joints that are seen."""
        if not self.missing.any():
            return size_of(self.poses[..., : self.axes])
        return math.sqrt(np.vdot(self._offsets, self._offsets) / np.count_nonzero(self._seen))

    @cached_property
    def glimpses(self) -> "Body":
        """A few of its frames, which are enough to tell its size and which way is up."""
        return self[:: len(self.frames) // 8 + 1]

    @property
    def coordinates(self) -> np.ndarray:
        """[frames,V,axes], with NaN for missing joints."""
        return np.where(self._seen, self.poses[..., : self.axes], np.nan)

    def prominence(self) -> float:
        """High for a body that stays long, looks large and moves its limbs. Merely crossing the image adds nothing."""
        usual_pose = self._offsets.sum(0) / np.maximum(self._seen.sum(0), 1)
        articulation = np.sqrt(np.square((self._offsets - usual_pose) * self._seen).sum() / self._seen.sum())
        return len(self.frames) * self.size * float(articulation + _STILL_WEIGHT * self.size)

    def stands_along_y(self, layout: Layout, sign: int) -> bool:
        """Whether the trunk is over a body's size from the legs, mostly along y, towards its + or − end."""
        if not layout.has_legs:
            return False
        members, whole = _trunk_and_legs(layout.parts), not self.missing.any()
        sums = members @ (self.poses[..., : self.axes] if whole else self._points).sum(0)
        counts = members.sum(1) * len(self.frames) if whole else members @ self._seen.sum(0)[:, 0]
        if not counts.all():
            return False
        upward = sums[0] / counts[0] - sums[1] / counts[1]
        return bool(sign * upward[1] > 0 and np.abs(upward).argmax() == 1 and sign * upward[1] > self.size > 0)

    def reach(self, frames: np.ndarray | int) -> np.ndarray | float:
        """How far it can have moved in so many frames."""
        return self.size * (1 + frames / _FRAMES_TO_MOVE_OWN_SIZE)

    def cut_at_jumps(self, crowded: np.ndarray) -> list["Body"]:
        """Detectors that do not track list people in any order, so a "track" can leap from one to another."""
        both = self._seen[1:] & self._seen[:-1]
        moves = np.linalg.norm((np.diff(self._points, axis=0) * both).sum(1) / np.maximum(both.sum(1), 1), axis=-1)
        leaps = (moves > self.reach(np.diff(self.frames))) & (crowded[self.frames[1:]] | crowded[self.frames[:-1]])
        bounds = [0, *(np.flatnonzero(leaps) + 1), len(self.frames)]
        return [self[start:end] for start, end in itertools.pairwise(bounds)]


@cache
def _trunk_and_legs(parts: Groups) -> np.ndarray:
    """[2,V]: 1 for the joints of each."""
    joints = np.arange(sum(map(len, parts)))
    return np.array([np.isin(joints, parts[0]), np.isin(joints, parts[3] + parts[4])], float)


def find_bodies(
    recording: Recording, min_confidence: float, persons: int, *, rank: bool, known: Known = _NOTHING
) -> tuple[list[Body], dict[str, int]]:
    """At most `persons` bodies, and the counts of the bystanders and wild joints that are left out.

    Tracks come most prominent first. With `rank`, so do the bodies of an array.
    """
    assert recording.channels
    values, axes = recording.values, len(recording.channels.removesuffix("c"))
    missing = missing_joints(values, recording.channels, min_confidence)
    seen: np.ndarray = np.logical_not(missing.all(-1))
    if recording.tracks is None:
        tracks = [Body(np.arange(recording.frames), *slot, axes) for slot in zip(values, missing, strict=True)]
    else:
        frames, slots = np.nonzero(seen.T)
        order = np.argsort(recording.tracks[slots, frames], kind="stable")
        starts = np.flatnonzero(np.diff(recording.tracks[slots, frames][order])) + 1
        places = [(slots[rows], frames[rows]) for rows in np.split(order, starts)]
        tracks = [Body(place[1], values[place], missing[place], axes) for place in places]
    bodies, left_out, crowded = [], {"wild_joints": 0}, seen.sum(0) > 1
    for body in filter(None, map(Body.where_seen, tracks)):
        # First, since one wild joint would cut a track, or make a bystander look large and lively.
        wild = wild_joints(body.poses[..., :axes], body.missing, crowded[body.frames], known)
        if wild is not None:
            left_out["wild_joints"] += int(wild.sum())
            body.missing |= wild
        if left := body if wild is None else body.where_seen():
            bodies.append(left)
    if len(bodies) > 1 and (rank or recording.tracks is not None):
        bodies = _rejoin([piece for body in bodies for piece in body.cut_at_jumps(crowded)])
        # Rounding errors must not decide between equals.
        bodies.sort(key=lambda body: float(f"{body.prominence():.4g}"), reverse=True)
    left_out["bystanders"] = len(bodies[persons:])
    return bodies[:persons], left_out


def _distance(earlier: Body, later: Body) -> float:
    """From the end of one track to the start of another, or infinity if they cannot be one body."""
    gap = later.frames[0] - earlier.frames[-1]
    smaller, larger = sorted((earlier, later), key=lambda body: body.size)
    follows = gap >= -1 and later.frames[-1] > earlier.frames[-1]
    if not follows or (gap > _BRIEF_GAP and larger.size > 1.5 * smaller.size):
        return np.inf
    distance = float(np.linalg.norm(earlier.middles[-1] - later.middles[0]))
    return distance if distance <= smaller.reach(max(gap, 0)) else np.inf


def _rejoin(tracks: list[Body]) -> list[Body]:
    """Joins each track to one that ended within reach of its start: trackers give a lost body a new ID."""
    chains: list[list[Body]] = []
    recent: list[list[Body]] = []
    for track in sorted(tracks, key=lambda body: body.frames[0]):
        recent = [chain for chain in recent if track.frames[0] - chain[-1].frames[-1] <= _LONGEST_GAP]
        recent = sorted(recent, key=lambda chain: chain[-1].frames[-1])[-2 * MAX_BODIES :]
        distances = [_distance(chain[-1], track) for chain in recent]
        if min(distances, default=np.inf) < np.inf:
            chain = recent[np.argmin(distances)]
            chain.append(track[int(np.searchsorted(track.frames, chain[-1].frames[-1], "right")) :])
        else:
            chains.append([track])
            recent.append(chains[-1])
    return [Body.joined(chain) for chain in chains]
