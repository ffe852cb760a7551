"""Choosing the layout of a user's skeletons, checking one that they state, and making one where none fits."""

import re
from collections.abc import Sequence

import numpy as np

from fastfusion.data.cleaning.check_axes import check_regrouped_bones
from fastfusion.data.core.anatomy import Anatomy, shortest_tree
from fastfusion.errors import InputError
from fastfusion.layouts import BY_JOINT_COUNT, MAX_JOINTS, PART_NAMES, Groups, Layout

_STEADINESS = 8.0  # a bone is short, but above all it keeps its length, within a clip and between clips
# A single letter counts only at the start of a word, or as a capital at its end.
_SIDES = {"left": "right", "Left": "Right", "LEFT": "RIGHT", "l": "r", "L": "R"}
_LEFT = re.compile(r"left|Left|LEFT|(?<![A-Za-z])[lL]|(?<=[a-z])L(?![a-z])")


def are_names(names: Sequence[str]) -> bool:
    """Whether they tell the joints apart by more than a number."""
    return len(set(names)) == len(names) and len({re.sub("[0-9]+", "", name) for name in names}) > 1


def check_layout(origin: object, layout: Layout, clips: list[np.ndarray]) -> None:
    """Refuses a stated layout that the coordinates [T,V,axes] of some clips clearly contradict."""
    if not clips:
        return
    if not (anatomy := Anatomy(clips)).fitting_layout():
        check_regrouped_bones(origin, clips, layout, anatomy.misfit(layout))
    if reason := anatomy.contradiction(layout):
        raise InputError(f"{origin}: {reason}. Correct data.layout, or leave it out to have the data decide")


def choose_layout(origin: object, clips: list[np.ndarray], names: Sequence[str]) -> Layout:
    """The layout of coordinates [T,V,axes], whose joints have no names or those of no built-in layout."""
    if (joints := clips[0].shape[1]) > MAX_JOINTS:
        raise InputError(f"{origin}: {joints:,} joints are more than the limit of {MAX_JOINTS}")
    anatomy = Anatomy(clips)
    if not are_names(names):
        if fitting := anatomy.fitting_layout():
            return fitting
        check_regrouped_bones(origin, clips)
    over_time, over_joints = _changes(clips)
    advice = "If these are skeletons of [frames, joints, channels], set data.layout"
    if anatomy.looks_like_body() is False and (are_names(names) or over_time < 0.7 * over_joints):
        raise InputError(
            f"{origin}: the values move like sensor channels, not like {joints} joints. {advice}. "
            "If they are sensors, put the word imu in the files' names"
        )
    if are_names(names):
        return found_layout(anatomy, names)
    if (usual := BY_JOINT_COUNT.get(joints)) and not anatomy.contradiction(usual):
        return usual
    if over_time > 2 * over_joints:
        raise InputError(f"{origin}: the axis of length {joints} looks like time, not like joints. {advice}")
    return found_layout(anatomy)


def _changes(clips: list[np.ndarray]) -> tuple[float, float]:
    """By how much a pose differs from one frame to the next, and from one joint to the next. Equal for mere noise."""
    poses = [np.ma.masked_invalid(clip[:1000]) for clip in clips]
    poses = [clip - clip.mean(1, keepdims=True) for clip in poses]
    changes = [np.concatenate([np.ma.diff(clip, axis=axis).compressed() for clip in poses]) for axis in (0, 1)]
    over_time, over_joints = (float(np.abs(change).mean()) if len(change) else np.nan for change in changes)
    return over_time, over_joints


def found_layout(anatomy: Anatomy, names: Sequence[str] = ()) -> Layout:
    """The tree of the shortest and steadiest bones, rooted at the most central joint, with its branches as parts.

    Only names give mirror pairs, since a wrong pair would spoil every mirrored clip.
    """
    spans = np.fmax.reduce(anatomy.distances)  # to the farthest joint
    root = int(np.where(spans > 0, spans, np.inf).argmin())
    parents = shortest_tree(anatomy.distances + _STEADINESS * (anatomy.sways + anatomy.spreads), root)
    parts = _parts(parents, root)
    return Layout(
        f"found{anatomy.joints}",
        parents=tuple(parents.tolist()),
        parts=parts,
        centre=(root,),
        mirror=_mirror_pairs(names),
        joint_names=tuple(names),
        part_names=tuple(f"part_{number + 1}" for number in range(len(parts))),
    )


def _parts(parents: np.ndarray, root: int) -> Groups:
    """The core, and up to four branches of about its size. Of equal branches, one that starts at a fork is taken."""
    joints = ancestors = np.arange(len(parents))
    below = np.zeros((len(joints), len(joints)), bool)  # row j marks joint j and all that hang from it
    for _ in joints:
        below[ancestors, joints], ancestors = True, parents[ancestors]
    at_fork, core, branches = np.bincount(parents)[parents] > 1, np.ones(len(joints), bool), []
    for remaining in range(min(len(PART_NAMES), len(joints)), 1, -1):
        unevenness = np.abs((below & core).sum(1) - core.sum() / remaining) - 0.9 * at_fork
        branches.append(below[np.where(core & (joints != root), unevenness, np.inf).argmin()] & core)
        core = core & ~branches[-1]
        if core.sum() == 1:
            break
    return tuple(tuple(np.flatnonzero(part).tolist()) for part in (core, *sorted(branches, key=np.argmax)))


def _mirror_pairs(names: Sequence[str]) -> tuple[tuple[int, int], ...]:
    """The joints whose names differ only in a side, as left_paw and right_paw do, or LASI and RASI."""
    numbers, pairs = {name: joint for joint, name in enumerate(names)}, dict[int, int]()
    for joint, name in enumerate(names):
        for side in _LEFT.finditer(name):
            twin = numbers.get(name[: side.start()] + _SIDES[side[0]] + name[side.end() :])
            if twin is not None and not {joint, twin} & {*pairs, *pairs.values()}:
                pairs[joint] = twin
    return tuple(pairs.items())
