"""Cleaned clips, and the labels and splits that make them a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fastfusion.data import splits
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.options import MODALITIES
from fastfusion.data.core.sources import Video
from fastfusion.data.core.store import ClipStore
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
        kind: the reader that recognised the data.
        labels: int64 [N], positions in `classes`.
        subjects: str [N], where they are known.
        recordings: str [N]. Clips that were cut from one recording share a value.
        hashes: uint64 [N,3], each clip's `splits.digests_of`.
        splits: clip indices under "train", "test" and, where the data gives one, "val".
        split_given: False if the test clips were held out at random.
        split_rule: a sentence that says how the clips were split.
    """

    kind: str
    classes: tuple[str, ...]
    labels: np.ndarray
    subjects: np.ndarray | None
    recordings: np.ndarray
    hashes: np.ndarray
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

    def hold_out(
        self, indices: Sequence[int] | np.ndarray, share: float, seed: int = 0
    ) -> tuple[np.ndarray, np.ndarray, str]:
        """Divides clips into those kept and those held out, and says how.

        Whole subjects are held out if they are known, else a share of each class. A recording stays on one side.
        Nothing is held out if that would leave a class without clips.
        """
        indices = np.asarray(indices, np.int64)
        subjects = None if self.subjects is None else self.subjects[indices]
        held, rule = splits.hold_out(
            self.labels[indices], subjects, self.recordings[indices], self.digests()[indices], share, seed
        )
        return indices[~held], indices[held], rule
