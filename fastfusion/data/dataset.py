"""Cleaned clips, and the labels and splits that make them a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastfusion.data import splits
from fastfusion.data.clip_format import ClipFormat
from fastfusion.data.options import MODALITIES, check_choice
from fastfusion.data.sources import Video
from fastfusion.data.store import ClipStore


@dataclass(frozen=True, eq=False, repr=False)
class Clips:
    """What samplers draw from. A modality that no clip has is None."""

    names: list[str]
    format: ClipFormat
    skeleton: ClipStore | None
    inertial: ClipStore | None
    videos: list[Video | None] | None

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
        hashes: uint64 [N], of each clip's first modality as it was recorded.
        splits: clip indices under "train", "test" and, where the data gives one, "val".
        split_given: False if the test clips were held out at random.
        split_rule: a sentence that says how the clips were split.
        anomalies: counts of what was mended or left out.
        notes: sentences that a user should read before training.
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
    anomalies: dict[str, int]
    notes: list[str]

    def digests(self) -> np.ndarray:
        """uint64 [N]: equal for clips whose recorded values are equal, in every process and release."""
        return self.hashes

    def duplicated_test_clips(self) -> np.ndarray:
        """The indices of test clips that are exact copies of training clips."""
        test = self.splits["test"]
        return test[np.isin(self.hashes[test], self.hashes[self.splits["train"]])]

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
            self.labels[indices], subjects, self.recordings[indices], self.hashes[indices], share, seed
        )
        return indices[~held], indices[held], rule
