"""What coordinates say about the body that they come from, whatever its unit, place and direction.

docs/skeletons.md says how the thresholds were set, and how often they err.
"""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from fastfusion.layouts import BUILT_IN, BY_JOINT_COUNT, Layout

_FRAMES_OF_A_CLIP = 16
_FEWEST_FRAMES, FEWEST_JOINTS = 12, 10  # with fewer, chance can look like anything
_FITS_WELL, _FITS, _CONTRADICTS = 0.27, 0.42, 0.8  # misfits
_RIGID = 0.8  # how much short lines change their length, against all lines
_LIMBER, _LOOSE = 0.25, 0.18  # by what share the distances between joints change: at most in a body, at least in others
_COUPLED, _INDEPENDENT = 0.55, 0.65  # how much neighbours move against each other


class Anatomy:
    """Measurements of a few frames from each of some clips [T,V,axes] of one kind of skeleton.

    Give coordinates only, without confidence. A joint that is not finite, or 0 on every axis, is left out.
    """

    def __init__(self, clips: Iterable[np.ndarray]) -> None:
        distances, sways, slips, motions, self._frames = [], [], [], [], 0
        with np.errstate(all="ignore"):
            for clip in clips:
                poses = clip[:: len(clip) // (_FRAMES_OF_A_CLIP + 1) + 1].astype(np.float64)
                poses[~(np.isfinite(poses).all(-1) & poses.any(-1))] = np.nan
                lengths = np.sqrt(_squared_distances(poses))
                lengths /= _mean(lengths, (1, 2))[:, None, None]
                moves = poses - _mean(poses, 0)
                motion = _mean(np.square(moves).sum(-1), 0)
                distances.append(_mean(lengths, 0))
                sways.append(_mean(np.abs(lengths - distances[-1]), 0))
                slips.append(_mean(_squared_distances(moves), 0) / _mean(motion, 0))
                motions.append((motion + motion[:, None]) / _mean(motion, 0))
                self._frames += max(len(poses) - 1, 0)
        # For each pair of joints, in units of the mean distance: how far apart they are, and by how much that changes.
        self.distances, self.sways = _mean(np.stack(distances), 0), _mean(np.stack(sways), 0)
        self.spreads = _mean(np.abs(np.stack(distances) - self.distances), 0)  # from one clip to another
        # And how much one moves against the other, and how much that would be if they moved independently.
        self._slips, self._motions = _mean(np.stack(slips), 0), _mean(np.stack(motions), 0)
        self.joints, self._clips = len(self.distances), len(distances)

    @cached_property
    def _links(self) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the shortest lines that connect the joints that are seen."""
        root = int(np.isfinite(self.distances).sum(0).argmax())
        return self._bones(shortest_tree(self.distances, root))

    def _bones(self, parents: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
        joints, others = np.arange(self.joints), np.fromiter(parents, int)
        measured = (joints != others) & np.isfinite(self.distances[joints, others])
        return joints[measured], others[measured]

    def _of_all_pairs(self, values: np.ndarray) -> float:
        return float(_mean(values[np.triu_indices(self.joints, 1)], 0))

    @property
    def slack(self) -> float:
        """By how much the shortest lines change their length. NaN if there is too little to tell."""
        return float(_mean(self.sways[self._links], 0)) if self._frames >= _FEWEST_FRAMES else np.nan

    def looks_like_body(self) -> bool | None:
        """True if nearby joints move together and keep their distance, while others do not keep theirs. False if
        they move independently and widely, as sensor channels and noise do. None if there is too little to tell.
        """
        if self._frames < _FEWEST_FRAMES or len(self._links[0]) < FEWEST_JOINTS - 1:
            return None
        with np.errstate(all="ignore"):
            slip = _mean(self._slips[self._links], 0) / _mean(self._motions[self._links], 0)
            looseness = self._of_all_pairs(self.sways / self.distances)
        if (
            slip < _COUPLED
            and looseness < _LIMBER
            and 1e-4 < self.sways[self._links].mean() / _RIGID < self._of_all_pairs(self.sways)
        ):
            return True
        return False if slip > _INDEPENDENT and looseness > _LOOSE else None

    def misfit(self, layout: Layout) -> float:
        """Near 0.1 for the right layout, and 1.5 for a shuffled one. NaN if too few joints are seen.

        It is the sum of how long the bones are, from 0 for the shortest possible to 1 for lines between random
        joints, and the share by which they differ from their mirror images.
        """
        (joints, parents), twins = self._bones(layout.parents), np.array(layout.mirror_order)
        if len(joints) < FEWEST_JOINTS - 1:
            return np.nan
        bones, shortest = self.distances[joints, parents], self.distances[self._links].mean()
        with np.errstate(all="ignore"):
            excess = (bones.mean() - shortest) / (self._of_all_pairs(self.distances) - shortest)
            asymmetry = _mean(np.abs(bones - self.distances[twins[joints], twins[parents]]), 0) / bones.mean()
        return float(excess + asymmetry)

    def fitting_layout(self) -> Layout | None:
        """The built-in layout that fits best, if any fits. The usual one for so many joints wins a close call."""
        misfits = {layout: self.misfit(layout) for layout in BUILT_IN.values() if layout.joints == self.joints}
        # The mean of unrelated clouds of points fits any layout half well.
        limit = _FITS if self._clips == 1 or self.looks_like_body() else _FITS_WELL
        best = min((layout for layout in misfits if misfits[layout] < limit), key=misfits.__getitem__, default=None)
        usual = BY_JOINT_COUNT.get(self.joints)
        return usual if best and usual and not _clearly_worse(misfits[usual], misfits[best]) else best

    def contradiction(self, layout: Layout) -> str | None:
        """Why these are clearly not the layout's joints, or None if they may be."""
        misfit, better = self.misfit(layout), self.fitting_layout()
        # A user's own tree may be longer than a built-in one for the same joints, and still be right.
        if better and (
            _clearly_worse(misfit, self.misfit(better)) if layout.name in BUILT_IN else misfit > _CONTRADICTS
        ):
            return f"the joints are not in the order of {layout.name}, but fit {better.name}"
        if misfit > _CONTRADICTS and self.looks_like_body():
            return f"the joints are not in the order of {layout.name}, whose bones would be long and lopsided"
        return None


def _clearly_worse(misfit: float, other: float) -> bool:
    return misfit - other > min(0.03 + 0.4 * other, 0.12)


def shortest_tree(costs: np.ndarray, root: int) -> np.ndarray:
    """Each joint's parent in the minimum spanning tree, by Prim's method. A joint without costs hangs from the root.

    SciPy has this too, but takes longer to import than most datasets take to load.
    """
    costs = np.nan_to_num(costs, nan=np.inf)
    parents, nearest, waiting = np.full(len(costs), root), costs[root].copy(), np.arange(len(costs)) != root
    while waiting.any():
        joint = np.flatnonzero(waiting)[nearest[waiting].argmin()]
        waiting[joint] = False
        closer = waiting & (costs[joint] < nearest)
        parents[closer], nearest[closer] = joint, costs[joint, closer]
    return parents


def _squared_distances(poses: np.ndarray) -> np.ndarray:
    """[T,V,axes] to [T,V,V]."""
    return np.asarray(sum(np.square(axis[:, None] - axis[..., None]) for axis in np.moveaxis(poses, -1, 0)))


def _mean(values: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """Of the finite values, or NaN. Unlike `np.nanmean`, it does not warn where there are none."""
    finite = np.isfinite(values)
    count = finite.sum(axis)
    return np.where(finite, values, 0).sum(axis) / np.where(count, count, np.nan)


def are_seen(coordinates: np.ndarray) -> np.ndarray:
    """False where a file has one of the usual marks for a missing joint."""
    return np.isfinite(coordinates) & (coordinates != 0) & (coordinates != -1)


def length_of(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...i,...i", vectors, vectors))
