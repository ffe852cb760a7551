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
    form, digests = dataset.format, dataset.digests().tolist()
    oddities = {
        "one_frame_clips": int(np.sum(lengths.get("skeleton") == 1)),
        "repeated_clips": len(dataset) - len(set(digests)),
        "copies_with_another_label": len(set(zip(digests, dataset.labels, strict=True))) - len(set(digests)),
        "classes_without_training_clips": counts["train"].count(0),
        "classes_without_test_clips": counts["test"].count(0),
    }
    return {
        "kind": dataset.kind,
        "clips": len(dataset),
        "classes": list(dataset.classes),
        "modalities": {name: int(dataset.has(name).sum()) for name in dataset.modalities},
        "subjects": None if dataset.subjects is None else len(np.unique(dataset.subjects)),
        "splits": {side: len(clips) for side, clips in dataset.splits.items()},
        "split_rule": dataset.split_rule,
        "class_counts": {name: {side: counts[side][n] for side in counts} for n, name in enumerate(dataset.classes)},
        "skeleton": form.layout
        and {"layout": form.body.name, "joints": form.body.joints, "channels": form.channels, "persons": form.persons},
        "layout": form.layout and form.layout.to_dict(),
        "inertial_channels": form.inertial_channels,
        "lengths": {
            name: {"min": int(frames.min()), "median": float(np.median(frames)), "max": int(frames.max())}
            for name, frames in lengths.items()
            if len(frames)
        },
        "store_bytes": sum(store.nbytes for store in stores.values() if store is not None),
        "test_clips_duplicated_in_train": len(copies),
        "duplicates": {dataset.names[copy]: dataset.names[original] for copy, original in copies.items()},
        "anomalies": dataset.anomalies | {name: count for name, count in oddities.items() if count},
        "notes": dataset.notes,
    }
