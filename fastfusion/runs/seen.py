"""Which clips of some data a run has seen: their frames, their recording or their subject.

Contents decide. Names count only once the data is known to be named as the run's was, because unrelated datasets have
a clip1.csv and a subject 1 too.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastfusion.data import Dataset, landmarks
from fastfusion.data.loading.provenance import source_of
from fastfusion.data.splits import find_copies, plain_number
from fastfusion.runs.split_record import SplitRecord


class Seen(NamedTuple):
    """Each is bool [N]: the clips that share this with some clips of a run."""

    frames: np.ndarray
    recording: np.ndarray
    subject: np.ndarray


def seen_clips(records: Sequence[SplitRecord], dataset: Dataset, path: str | None, train: np.ndarray) -> Seen:
    """What these runs trained or validated on, of the data at `path`. Each clip counts under its first reason only.

    A split may divide a recording or a subject on purpose, as a cross-view one does. So those with clips in `train`,
    the data's own training clips, do not count. If there are none, those that the run also tested on do not.
    """
    frames, recording, subject = np.zeros((3, len(dataset)), bool)
    sources = np.array([source_of(name) for name in dataset.names])
    for record in records:
        related = (bool(path) and path == record.content["path"]) or _resembles(record, dataset)
        learned, tested = _traces(record, dataset, sources, related=related)
        frames |= learned.frames
        divided = train if train.size else tested.frames | tested.recording
        # A test clip that copies a training clip says nothing about the rest of its recording or its subject.
        known = (learned.frames & ~tested.frames) | _spread(sources, learned.recording, divided)
        recording |= _spread(dataset.recordings, known, divided)
        if dataset.subjects is not None:
            divided = train if train.size else divided | tested.subject
            subject |= _spread(dataset.subjects, known | learned.subject, divided)
    return Seen(frames, recording & ~frames, subject & ~recording & ~frames)


def _spread(groups: np.ndarray, known: np.ndarray, divided: np.ndarray) -> np.ndarray:
    """The clips of the groups that have a known clip and no divided one."""
    chosen = set(groups[known].tolist()) - set(groups[divided].tolist()) - {""}
    return _among(groups.tolist(), chosen)


def _resembles(record: SplitRecord, dataset: Dataset) -> bool:
    """Whether most clips that have a recorded name look more like their namesake than like any other recorded clip."""
    named = np.flatnonzero(_among(dataset.names, set(record.names.values())))
    if not len(record.sketches) or not len(sketches := landmarks.sketches_of(dataset.stores, named.tolist())):
        return False
    nearest = landmarks.Finder(record.sketches).clips_with(sketches)
    pairs = zip(sketches["clip"].tolist(), nearest.tolist(), strict=True)
    return 2 * sum(dataset.names[ours] == record.names.get(theirs) for ours, theirs in pairs) > len(sketches)


def _traces(record: SplitRecord, dataset: Dataset, sources: np.ndarray, *, related: bool) -> list[Seen]:
    """What each clip itself shares with the clips that the run learned from, and with those that it tested on.

    `related` says whether names count if no clip is recognised by its contents.
    """
    sides = [np.concatenate([record.clips["train"], record.clips["val"]]), record.clips["test"]]
    by_frames = _same_frames(record, sides, dataset)
    by_outline = np.array([_same_outline(record, side, dataset) for side in sides])
    originals = np.where(by_frames.max(0) >= 0, by_frames.max(0), by_outline.max(0))

    def agree(ours: Sequence[str], theirs: Mapping[int, str]) -> bool:
        votes = [name == theirs.get(clip) for name, clip in zip(ours, originals.tolist(), strict=True) if clip >= 0]
        return 2 * sum(votes) > len(votes) if votes else related

    their_sources = {clip: source_of(name) for clip, name in record.names.items()}
    their_subjects = {clip: plain_number(subject) for clip, subject in record.subjects.items()}
    subjects = [""] * len(dataset) if dataset.subjects is None else list(map(plain_number, dataset.subjects.tolist()))
    # Where the names hold, a known name with unknown contents is a file that has been edited.
    edited = (by_frames.max(0) < 0) & agree(sources.tolist(), their_sources)
    same_people = agree(subjects, their_subjects)
    traces = [
        Seen(
            (frames >= 0) | edited & _among(dataset.names, {record.names[clip] for clip in side}),
            (outline >= 0) | edited & _among(sources.tolist(), {their_sources[clip] for clip in side}),
            same_people & _among(subjects, {their_subjects.get(clip) for clip in side}),
        )
        for side, frames, outline in zip((side.tolist() for side in sides), by_frames, by_outline, strict=True)
    ]
    traces[0].frames[find_copies(dataset.hashes, np.array(record.inherited, np.uint64)) >= 0] = True
    return traces


def _same_frames(record: SplitRecord, sides: list[np.ndarray], dataset: Dataset) -> np.ndarray:
    """[sides, N]: for each clip, a recorded clip of that side with which it shares frames, or −1."""
    found = np.full((len(sides), len(dataset)), -1)
    for side, row in zip(sides, found, strict=True):
        holders = {digest: clip for clip in side.tolist() for digest in record.digests[clip]}
        row[:] = [max(holders.get(digest, -1) for digest in own) for own in dataset.hashes.tolist()]
    if len(record.landmarks) and len(others := np.flatnonzero(found.max(0) < 0)):
        finders = [landmarks.Finder(record.landmarks[np.isin(record.landmarks["clip"], side)]) for side in sides]
        for clip in others.tolist():
            for marks in landmarks.marks_of(dataset.stores, clip):
                for finder, row in zip(finders, found, strict=True):
                    row[clip] = finder.clips_with(marks).max(initial=row[clip])
    return found


def _same_outline(record: SplitRecord, side: np.ndarray, dataset: Dataset) -> np.ndarray:
    """[N]: for each clip, a recorded clip of that side that comes from the same file's contents, or −1."""
    found = np.full(len(dataset), -1)
    if len(known := record.outlines[np.isin(record.outlines["clip"], side)]):
        np.maximum.at(found, dataset.outlines["clip"], landmarks.Finder(known).clips_with(dataset.outlines))
    return found


def _among(names: Sequence[str], chosen: set) -> np.ndarray:
    return np.array([name in chosen for name in names], bool)
