"""Holding clips out without leaking: whole subjects where they are known, and always whole recordings."""

from collections.abc import Hashable, Iterable

import numpy as np


def hold_out(
    labels: np.ndarray,
    subjects: np.ndarray | None,
    recordings: np.ndarray,
    digests: np.ndarray,
    share: float,
    seed: int,
) -> tuple[np.ndarray, str]:
    """Which clips to hold out, and a phrase that says how they were chosen. Every class keeps a clip."""
    if share == 0 or not len(labels):
        return np.zeros(len(labels), bool), "nothing is held out"
    random = np.random.default_rng(seed)
    reason = "subjects are not known"
    if subjects is not None:
        held = _choose(labels, _groups(subjects, recordings), share, random, stratified=False)
        if held.any():
            names = np.unique(subjects[held]).tolist()
            listed = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
            return held, f"{len(names)} of {len(np.unique(subjects))} subjects are held out whole ({listed})"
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
