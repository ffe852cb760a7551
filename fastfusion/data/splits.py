"""Keeping the splits apart: holding out whole subjects and recordings, and finding copies by their contents."""

import hashlib
import re
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from fastfusion.data.core.recording import RawClip, Recording
from fastfusion.data.core.sources import Video
from fastfusion.files import blaming

_VIDEO_BYTES = 64 << 10


class Suspicion(NamedTuple):
    """Each clip's subject if the names are what they seem, or "" where they give none, and why they seem so."""

    subjects: list[str]
    reason: str


def plain_number(name: str) -> str:
    """01 and 1.0 as 1. Other names stay as they are."""
    return re.sub(r"^0*([0-9]+)([.,]0*)?$", r"\1", name)


def hold_out(
    labels: np.ndarray,
    subjects: np.ndarray | None,
    recordings: np.ndarray,
    digests: np.ndarray,
    share: float,
    seed: int,
    reason: str = "subjects are not known",
) -> tuple[np.ndarray, str]:
    """Which clips to hold out, and a phrase that says how they were chosen. Every class keeps a clip.

    A subject "" is never held out. `reason` says why there are no `subjects`.
    """
    if share == 0 or not len(labels):
        return np.zeros(len(labels), bool), "nothing is held out"
    random = np.random.default_rng(seed)
    if subjects is not None:
        groups = [group for group in _groups(subjects, recordings) if (subjects[group] != "").all()]
        held = _choose(labels, groups, share, random, stratified=False)
        if held.any():
            names = np.unique(subjects[held]).tolist()
            listed = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
            return held, f"{len(names)} of {len(set(subjects.tolist()) - {''})} subjects are held out whole ({listed})"
        reason = "no subject can be held out without losing a class"
    held = _choose(labels, _groups(recordings, digests), share, random, stratified=True)
    if not held.any():
        return held, (
            "nothing is held out, as each recording is the only one of some class "
            "(a manifest's recording column can divide a long one)"
        )
    return held, f"{reason}, so a stratified {held.mean():.0%} of the clips is held out, in whole recordings"


def linked(keys_of_clips: Iterable[Iterable[Hashable]]) -> list[int]:
    """For each clip, the first clip that it is linked to, directly or not, by a shared key."""
    leaders: list[int] = []
    holders: dict[Hashable, int] = {}

    def leader(clip: int) -> int:
        while leaders[clip] != clip:
            leaders[clip] = clip = leaders[leaders[clip]]
        return clip

    for clip, keys in enumerate(keys_of_clips):
        leaders.append(clip)
        for key in keys:
            first, second = sorted((leader(holders.setdefault(key, clip)), leader(clip)))
            leaders[second] = first
    return [leader(clip) for clip in range(len(leaders))]


def _groups(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    """Sets of clips that are linked by a shared value in either array."""
    leaders = np.array(linked(map(enumerate, zip(first.tolist(), second.tolist(), strict=True))))
    order = np.argsort(leaders, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(leaders[order])) + 1)


def _choose(
    labels: np.ndarray, groups: list[np.ndarray], share: float, random: np.random.Generator, *, stratified: bool
) -> np.ndarray:
    held = np.zeros(len(labels), bool)
    total = np.bincount(labels)
    left = total.copy()
    wanted = np.maximum(np.round(share * left), 1)
    taken, wanted_groups = 0, max(round(share * len(groups)), 1)
    for index in random.permutation(len(groups)):
        classes, counts = np.unique(labels[groups[index]], return_counts=True)
        if stratified:
            closer = np.abs(wanted[classes] - counts).sum() < np.abs(wanted[classes]).sum()
            helps = bool(closer or (left[classes] == total[classes]).all())
        else:
            helps = taken < wanted_groups
        if helps and (counts < left[classes]).all():
            held[groups[index]] = True
            left[classes] -= counts
            wanted[classes] -= counts
            taken += 1
            if stratified and wanted.max() <= 0:
                break
    return held


def find_copies(digests: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each clip's `digests` [N,3], a row of `known` that holds one of them, or −1."""
    rows = {digest: row for row, own in enumerate(np.c_[known].tolist()) for digest in own if digest}
    return np.array([next((rows[digest] for digest in own if digest in rows), -1) for own in digests.tolist()], int)


def digests_of(clip: RawClip) -> tuple[int, int, int]:
    """For the skeleton, the inertial data and the video; 0 where the clip lacks one.

    Runs record these, so their definition must not change.
    """
    return (
        _hash(_without_padding(clip.skeleton).data) if clip.skeleton else 0,
        _hash(np.ascontiguousarray(clip.inertial.values).data) if clip.inertial else 0,
        _hash(video_key(clip.rgb)) if clip.rgb else 0,
    )


def _hash(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def _without_padding(recording: Recording) -> np.ndarray:
    if recording.frames and (np.abs(recording.values[:, -1]) > 0).any((1, 2)).all():
        return np.ascontiguousarray(recording.values)
    filled: np.ndarray = np.any(np.abs(recording.values).reshape(*recording.values.shape[:2], -1) > 0, -1)
    frames = np.flatnonzero(filled.any(0)).max(initial=-1) + 1
    return np.ascontiguousarray(recording.values[filled.any(1), :frames])


def video_key(video: Video) -> bytes:
    with blaming(video.source), video.source.open() as file:
        return f"{video.source.size()} {video.start:.6f} {video.end:.6f}".encode() + file.read(_VIDEO_BYTES)
