"""split.json: which clips a run trained, validated and tested on, recognised by their content."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastfusion import files
from fastfusion.data import Dataset

SPLITS = ("train", "val", "test")


def fingerprint(dataset: Dataset) -> str:
    """Changes when any clip's content, label or place does."""
    digest = hashlib.sha256("\n".join(dataset.classes).encode(errors="replace"))
    for array in (dataset.hashes, dataset.labels):
        digest.update(array.tobytes())
    return digest.hexdigest()


def write_split(path: Path, dataset: Dataset, inherited: np.ndarray) -> None:
    """A clip is a row [index, name, hash of each modality]. `inherited` is what earlier runs learned from."""
    digests = dataset.hashes
    splits = {
        split: [[index, dataset.names[index], *_spelled(digests[index])] for index in dataset.splits[split].tolist()]
        for split in SPLITS
    }
    record = {"fingerprint": fingerprint(dataset), "rule": dataset.split_rule, "splits": splits}
    files.write_json(path, record | {"inherited": _spelled(inherited)}, indent=None)


@dataclass(frozen=True)
class SplitRecord:
    fingerprint: str
    rule: str
    clips: dict[str, np.ndarray]
    trained: np.ndarray  # content hashes of the training clips
    seen: np.ndarray  # and also of the validation clips, and of all that the run's sources have seen

    @staticmethod
    def read(path: Path) -> "SplitRecord":
        record = files.read_json(path)
        with files.blaming(path, LookupError, TypeError, ValueError, OverflowError, what="damaged or unreadable"):
            rows = {split: record["splits"][split] for split in SPLITS}
            clips = {split: np.array([row[0] for row in rows[split]], np.int64) for split in SPLITS}
            trained, validated = ([text for row in rows[split] for text in row[2:]] for split in ("train", "val"))
            seen = _parsed([*trained, *validated, *record["inherited"]])
            return SplitRecord(record["fingerprint"], record["rule"], clips, _parsed(trained), seen)

    def describes(self, dataset: Dataset) -> bool:
        """Whether the dataset has the same clips in the same splits, whatever they are now called."""
        same_clips = self.fingerprint == fingerprint(dataset)
        return same_clips and all(np.array_equal(clips, dataset.splits[name]) for name, clips in self.clips.items())


def _spelled(digests: np.ndarray) -> list[str]:
    return [f"{digest:016x}" for digest in digests.tolist() if digest]


def _parsed(texts: list[str]) -> np.ndarray:
    return np.array([int(text, 16) for text in texts], np.uint64)
