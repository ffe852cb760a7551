"""split.json: which clips a run trained, validated and tested on, and what is needed to recognise them."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastfusion import files
from fastfusion.data import Dataset, landmarks
from fastfusion.data.splits import plain_number

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class SplitRecord:
    """Clips are numbered by their places in the dataset that the run was given.

    Attributes:
        content: the file's, with "path" for where the data lay.
        clips: those of each split.
        digests: each clip's content hashes.
        subjects, landmarks, outlines, sketches: empty in format 1, which did not record them.
        inherited: in format 1, all that is known of earlier runs: the hashes of the clips that they learned from.
        earlier: the records of the runs that lent this one its first weights, directly or not.
    """

    content: dict[str, Any]
    fingerprint: str
    rule: str
    clips: dict[str, np.ndarray]
    names: dict[int, str]
    digests: dict[int, list[int]]
    subjects: dict[int, str]
    landmarks: np.ndarray
    outlines: np.ndarray
    sketches: np.ndarray
    inherited: list[int]
    earlier: list["SplitRecord"]

    @staticmethod
    def read(path: Path, data_path: str | None = None) -> "SplitRecord":
        content = files.read_json(path)
        with files.blaming(path, LookupError, TypeError, ValueError, OverflowError, what="damaged or unreadable"):
            return SplitRecord._parse(content | {"path": data_path})

    @staticmethod
    def _parse(content: dict[str, Any]) -> "SplitRecord":
        rows = [row for split in SPLITS for row in content["splits"][split]]
        return SplitRecord(
            content,
            content["fingerprint"],
            content["rule"],
            {split: np.array([row[0] for row in content["splits"][split]], np.int64) for split in SPLITS},
            {row[0]: str(row[1]) for row in rows},
            {row[0]: _parse_digests(row[2:]) for row in rows},
            dict(enumerate(map(str, content.get("subjects", ())))),
            _parse_marks(content.get("landmarks", "")),
            _parse_marks(content.get("outlines", "")),
            _parse_marks(content.get("sketches", "")),
            _parse_digests(content.get("inherited", ())),
            list(map(SplitRecord._parse, content.get("earlier", ()))),
        )

    @property
    def lineage(self) -> list["SplitRecord"]:
        return [self, *self.earlier]

    def has_clips_of(self, dataset: Dataset) -> bool:
        """Whether the dataset has the same clips and labels in the same order, whatever the clips are now called."""
        # Format 1 read a manifest's label 001 as 1.
        spellings = dataset.classes, [plain_number(name) for name in dataset.classes]
        return any(self.fingerprint == _fingerprint(dataset, classes) for classes in spellings)

    def describes(self, dataset: Dataset) -> bool:
        """Whether they are also in the same splits."""
        same_splits = all(np.array_equal(clips, dataset.splits[name]) for name, clips in self.clips.items())
        return same_splits and self.has_clips_of(dataset)


def write_split(path: Path, dataset: Dataset, earlier: Sequence[SplitRecord]) -> None:
    """A clip is a row [index, name, hash of each modality]."""
    hashes = [[f"{digest:016x}" for digest in own if digest] for own in dataset.hashes.tolist()]
    splits = {split: dataset.splits[split].tolist() for split in SPLITS}
    marks = {
        "landmarks": landmarks.landmarks_of(dataset.stores, range(len(dataset))),
        "outlines": dataset.outlines,
        "sketches": landmarks.sketches_of(dataset.stores, range(len(dataset))),
    }
    content = {
        "fingerprint": _fingerprint(dataset, dataset.classes),
        "rule": dataset.split_rule,
        "splits": {split: [[clip, dataset.names[clip], *hashes[clip]] for clip in splits[split]] for split in SPLITS},
        "subjects": [] if dataset.subjects is None else dataset.subjects.tolist(),
        **{kind: base64.b64encode(own.tobytes()).decode() for kind, own in marks.items()},
        "earlier": [record.content | {"earlier": []} for record in earlier],
    }
    files.write_json(path, content, indent=None)


def _fingerprint(dataset: Dataset, classes: Sequence[str]) -> str:
    """Changes when any clip's content, label or place does."""
    digest = hashlib.sha256("\n".join(classes).encode(errors="replace"))
    for array in (dataset.hashes, dataset.labels):
        digest.update(array.tobytes())
    return digest.hexdigest()


def _parse_digests(texts: Sequence[str]) -> list[int]:
    return np.array([int(text, 16) for text in texts], np.uint64).tolist()


def _parse_marks(text: str) -> np.ndarray:
    marks = np.frombuffer(base64.b64decode(text, validate=True), landmarks.MARK)
    np.asarray_chkfinite(marks["point"])
    return marks
