"""What a dataset holds, in numbers."""

from typing import Any

import numpy as np

from fastfusion.data.loading.dataset import Dataset


def summarise(dataset: Dataset) -> dict[str, Any]:
    """Fit for JSON."""
    stores = {"skeleton": dataset.skeleton, "inertial": dataset.inertial}
    lengths = {name: store.frames[store.frames > 0] for name, store in stores.items() if store is not None}
    counts = {
        side: np.bincount(dataset.labels[clips], minlength=len(dataset.classes)).tolist()
        for side, clips in dataset.splits.items()
    }
    copies = dataset.copies_of_training_clips()
    layout = dataset.format.layout
    return {
        "kind": dataset.kind,
        "clips": len(dataset),
        "classes": list(dataset.classes),
        "modalities": {name: int(dataset.has(name).sum()) for name in dataset.modalities},
        "subjects": None if dataset.subjects is None else len(np.unique(dataset.subjects)),
        "splits": {side: len(clips) for side, clips in dataset.splits.items()},
        "split_rule": dataset.split_rule,
        "class_counts": {name: {side: counts[side][n] for side in counts} for n, name in enumerate(dataset.classes)},
        "skeleton": layout
        and {
            "layout": layout.name,
            "joints": layout.joints,
            "channels": dataset.format.channels,
            "persons": dataset.format.persons,
        },
        "inertial_channels": dataset.format.inertial_channels,
        "lengths": {
            name: {"min": int(frames.min()), "median": float(np.median(frames)), "max": int(frames.max())}
            for name, frames in lengths.items()
            if len(frames)
        },
        "store_bytes": sum(store.nbytes for store in stores.values() if store is not None),
        "test_clips_duplicated_in_train": len(copies),
        "duplicates": {dataset.names[copy]: dataset.names[original] for copy, original in copies.items()},
        "anomalies": dataset.anomalies | {name: count for name, count in _oddities(dataset, counts).items() if count},
        "notes": dataset.notes,
    }


def _oddities(dataset: Dataset, counts: dict[str, list[int]]) -> dict[str, int]:
    distinct = len(np.unique(dataset.digests()))
    return {
        "one_frame_clips": 0 if dataset.skeleton is None else int((dataset.skeleton.frames == 1).sum()),
        "repeated_clips": len(dataset) - distinct,
        "copies_with_another_label": len(set(zip(dataset.digests().tolist(), dataset.labels, strict=True))) - distinct,
        "classes_without_training_clips": counts["train"].count(0),
        "classes_without_test_clips": counts["test"].count(0),
    }
