"""Cleaned clips, and the labels and splits that make them a dataset."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fastfusion.data import landmarks, splits
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.options import MODALITIES, SplitBy
from fastfusion.data.core.sources import Video
from fastfusion.data.core.store import ClipStore
from fastfusion.errors import InputError
from fastfusion.settings import check_choice


@dataclass(frozen=True, eq=False, repr=False)
class Clips:
    """What samplers draw from.

    Attributes:
        anomalies: counts of what was mended or left out.
        notes: sentences that a user should read.
    """

    names: list[str]
    format: ClipFormat
    skeleton: ClipStore | None
    inertial: ClipStore | None
    videos: list[Video | None] | None
    anomalies: dict[str, int] = field(default_factory=dict, kw_only=True)
    notes: list[str] = field(default_factory=list, kw_only=True)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} clips of {', '.join(self.modalities)})"

    @property
    def modalities(self) -> tuple[str, ...]:
        return tuple(modality for modality in MODALITIES if self.has(modality).any())

    @property
    def stores(self) -> tuple[ClipStore | None, ClipStore | None]:
        return self.skeleton, self.inertial

    def has(self, modality: str) -> np.ndarray:
        """bool [N]: which clips have this modality."""
        check_choice("modality", modality, MODALITIES)
        if modality == "rgb" and self.videos is not None:
            return np.array([video is not None for video in self.videos], bool)
        store = {"skeleton": self.skeleton, "inertial": self.inertial}.get(modality)
        return np.zeros(len(self), bool) if store is None else store.frames > 0


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Clips):
    """
    Attributes:
        origin: the data's path, for messages.
        kind: the reader that recognised the data.
        labels: int64 [N], positions in `classes`.
        subjects: str [N], where they are known.
        suspicion: where they are not, but the clips' names suggest them.
        split_by: the option of that name.
        recordings: str [N]. Clips that were cut from one recording share a value.
        hashes: uint64 [N,3], each clip's `splits.digests_of`.
        outlines: `landmarks.outline_of` the files of the clips that were cut, or may have been resampled.
        splits: clip indices under "train", "test" and, where the data gives one, "val".
        split_given: False if the test clips were held out at random.
        split_rule: a sentence that says how the clips were split.
    """

    origin: str
    kind: str
    classes: tuple[str, ...]
    labels: np.ndarray
    subjects: np.ndarray | None
    suspicion: splits.Suspicion | None
    split_by: SplitBy | None
    recordings: np.ndarray
    hashes: np.ndarray
    outlines: np.ndarray
    splits: dict[str, np.ndarray]
    split_given: bool
    split_rule: str

    def digests(self) -> np.ndarray:
        """uint64 [N]: the digest of each clip's first modality."""
        return self.hashes[np.arange(len(self)), (self.hashes != 0).argmax(1)]

    def copies_of_training_clips(self, side: str = "test") -> dict[int, int]:
        """For each clip of this split that shares a modality's exact contents with a training clip, that clip."""
        train, clips = self.splits["train"], self.splits[side]
        rows = splits.find_copies(self.hashes[clips], self.hashes[train])
        return dict(sorted(zip(clips[rows >= 0].tolist(), train[rows[rows >= 0]].tolist(), strict=True)))

    def among(self, clips: np.ndarray, known: np.ndarray) -> np.ndarray:
        """For each of these clips, whether the digest of any of its modalities is in `known`."""
        return splits.find_copies(self.hashes[clips], known) >= 0

    def overlapping(self, clips: np.ndarray, others: np.ndarray) -> np.ndarray:
        """For each of these clips, whether it holds some of the very frames of one of the others."""
        pairs = np.array([*landmarks.overlaps(self.stores, np.union1d(clips, others))], int).reshape(-1, 2)
        return np.isin(clips, pairs[np.isin(pairs, others).any(1)])

    def hold_out(
        self, indices: Sequence[int] | np.ndarray, share: float, seed: int = 0
    ) -> tuple[np.ndarray, np.ndarray, str]:
        """Divides clips into those kept and those held out, and says how.

        Whole subjects are held out if they are known, else a share of each class. A recording stays on one side.
        Nothing is held out if that would leave a class without clips.

        Raises:
            InputError: if what seem to be people would be on both sides, and `split_by` has not allowed that.
        """
        indices = np.asarray(indices, np.int64)
        labels, recordings, digests = self.labels[indices], self.recordings[indices], self.digests()[indices]
        subjects = None if self.subjects is None or self.split_by == "clip" else self.subjects[indices]
        if share and (subjects is None or len(np.unique(subjects)) < 2):
            recordings = self._with_overlaps(indices)
        reason = 'data.split_by is "clip"' if self.split_by == "clip" else "subjects are not known"
        held, rule = splits.hold_out(labels, subjects, recordings, digests, share, seed, reason)
        if held.any() and self.split_by != "clip":
            self._check_people(indices[~held], indices[held])
        return indices[~held], indices[held], rule

    def with_test_split(self, share: float, seed: int) -> "Dataset":
        """The dataset with some training clips held out for testing, unless the data gives a test split."""
        if self.split_given:
            return self
        train, test, rule = self.hold_out(self.splits["train"], share, seed)
        rule = f"The data gives no test split: {rule}."
        return replace(self, splits=self.splits | {"train": train, "test": test}, split_rule=rule)

    def _with_overlaps(self, clips: np.ndarray) -> np.ndarray:
        """These clips' recordings, where clips that share frames are one recording whatever their names."""
        keys: dict[int, list[Hashable]] = {clip: [self.recordings[clip]] for clip in clips.tolist()}
        for pair in landmarks.overlaps(self.stores, clips):
            for clip in pair:
                keys[clip].append(pair)
        return np.array(splits.linked(keys[clip] for clip in clips.tolist()))

    def _check_people(self, kept: np.ndarray, held: np.ndarray) -> None:
        if self.suspicion:
            people, cause = np.array(self.suspicion.subjects), self.suspicion.reason
            other_way = 'set data.split_by to "subject" to hold out whole people'
        elif self.subjects is not None:
            people, cause = self.subjects, "no subject can be held out without losing a class"
            other_way = "choose data.test_subjects or data.validation_subjects"
        elif self.split_by == "subject":
            raise InputError(f"{self.origin}: data.split_by needs subjects, and none are named; add a 'subject' column")
        else:
            return
        first, second = (set(people[clips].tolist()) - {""} for clips in (kept, held))
        if first & second and len(first | second) > 1:
            raise InputError(
                f"{self.origin}: {cause}. A split by clip would score people whom the model has seen: {other_way}, "
                'or set data.split_by to "clip" to split by clip all the same'
            )
