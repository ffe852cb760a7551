"""split.json: which clips a run trained, validated and tested on."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastfusion.data import Dataset
from fastfusion.errors import InputError
from fastfusion.training import files


def fingerprint(dataset: Dataset) -> str:
    """Changes when any clip's content, label or place does."""
    digest = hashlib.sha256("\n".join(dataset.classes).encode(errors="replace"))
    for array in (dataset.digests(), dataset.labels):
        digest.update(array.tobytes())
    return digest.hexdigest()


def describe_split(dataset: Dataset) -> dict[str, Any]:
    """The file's contents: the data's fingerprint, and each split's clips as [index, name, content hash]."""
    digests = dataset.digests()
    splits = {
        split: [[index, dataset.names[index], f"{digests[index]:016x}"] for index in clips.tolist()]
        for split, clips in dataset.splits.items()
    }
    return {"fingerprint": fingerprint(dataset), "rule": dataset.split_rule, "splits": splits}


@dataclass(frozen=True)
class SplitRecord:
    fingerprint: str
    rule: str
    clips: dict[str, np.ndarray]
    digests: dict[str, np.ndarray]

    @staticmethod
    def read(path: Path) -> "SplitRecord":
        record = files.read_json(path)
        try:
            splits = {name: record["splits"][name] for name in ("train", "val", "test")}
            clips = {name: np.array([row[0] for row in rows], np.int64) for name, rows in splits.items()}
            digests = {name: np.array([int(row[2], 16) for row in rows], np.uint64) for name, rows in splits.items()}
            return SplitRecord(record["fingerprint"], record["rule"], clips, digests)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{path}: damaged ({error!r})") from error

    def describes(self, dataset: Dataset) -> bool:
        """Whether the dataset has the same clips in the same splits, whatever they are now called."""
        same_clips = self.fingerprint == fingerprint(dataset)
        return same_clips and all(np.array_equal(clips, dataset.splits[name]) for name, clips in self.clips.items())

    def has_seen(self, digests: np.ndarray) -> np.ndarray:
        """Whether the run trained or validated on each of these clips."""
        return np.isin(digests, np.concatenate([self.digests["train"], self.digests["val"]]))
