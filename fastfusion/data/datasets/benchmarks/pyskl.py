"""The annotation pickles of pyskl and MMAction2: 3D skeletons, or 2D keypoints with scores."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from fastfusion.data.core.catalogue import Catalogue, Entry, choose_split
from fastfusion.data.core.recording import RawClip, skeleton_recording
from fastfusion.data.core.sources import Source
from fastfusion.data.datasets.benchmarks import ntu
from fastfusion.data.datasets.kind import DatasetKind, Place
from fastfusion.data.formats import safe_pickle
from fastfusion.data.formats.safe_pickle import unwrapped
from fastfusion.errors import InputError

_SIDE = re.compile(r"_?(train|val|test)_?")


def _read(origin: str, annotation: dict[str, Any], _modalities: Collection[str]) -> RawClip:
    points, scores = unwrapped(annotation.get("keypoint")), unwrapped(annotation.get("keypoint_score"))
    if not isinstance(points, np.ndarray):
        raise InputError(f"{origin}: has no keypoint array")
    recording = skeleton_recording(origin, points)
    if scores is None:
        return RawClip(recording)
    if not isinstance(scores, np.ndarray) or scores.shape != points.shape[:-1] or scores.dtype.kind not in "fiu":
        raise InputError(f"{origin}: keypoint_score must be an array of {list(points.shape[:-1])} numbers")
    values = np.concatenate([points, scores[..., None]], -1)
    return RawClip(skeleton_recording(origin, values, "xyz"[: points.shape[-1]] + "c"))


def _sides(path: Path, lists: Any, asked: str | None) -> tuple[dict[str, str], str]:
    """The side of each clip in the chosen benchmark, and a sentence about it."""
    benchmarks: dict[str, dict[str, str]] = defaultdict(dict)
    for key in lists if isinstance(lists, dict) else ():
        if isinstance(key, str) and (match := _SIDE.search(key)):
            benchmarks[_SIDE.sub("", key, count=1) or "default"][match[1]] = key
    if not benchmarks:
        raise InputError(f"{path}: split must map names such as xsub_train and xsub_val to lists of clips")
    name = choose_split(path, asked and (_SIDE.sub("", re.sub(r"^ntu(60|120)-", "", asked)) or "default"), benchmarks)
    keys = benchmarks[name]
    if "test" not in keys and "val" in keys:
        keys["test"] = keys.pop("val")
    sides: dict[str, str] = {}
    for side, key in keys.items():
        clips = unwrapped(lists[key])
        clips = clips.tolist() if isinstance(clips, np.ndarray) and clips.ndim == 1 else clips
        if not isinstance(clips, list | tuple | set) or not all(isinstance(clip, str | int) for clip in clips):
            raise InputError(f"{path}: the split {key} must be a list of clip names")
        for clip in clips:
            if sides.setdefault(str(clip), side) != side:
                raise InputError(f"{path}: the clip {clip} is in both {keys[sides[str(clip)]]} and {key}")
    rule = "From the file: " + ", ".join(f"{key} is the {side} split" for side, key in keys.items()) + "."
    if others := [other for other in benchmarks if other != name]:
        rule += f" The file's other splits are chosen by {', '.join(f'data.split={other}' for other in others)}."
    return sides, rule


def _catalogue(place: Place, packed: Source) -> Catalogue:
    path, split = packed.path, place.split
    content = safe_pickle.load(path)
    annotations = content.get("annotations") if isinstance(content, dict) else content
    if not isinstance(annotations, list) or not annotations or not all(isinstance(a, dict) for a in annotations):
        raise InputError(f"{path}: expected a list of annotations, or a dict with that under 'annotations'")
    if any("raw_file" in annotation or "frame_inds" in annotation for annotation in annotations):
        raise InputError(f"{path}: is in the Kinetics form (raw_file, frame_inds), which is not supported")
    sides, rule = None, None
    if isinstance(content, dict) and "split" in content:
        sides, rule = _sides(path, content["split"], split)
    else:
        choose_split(path, split)

    entries, names = [], set()
    for number, annotation in enumerate(annotations):
        name, label = annotation.get("frame_dir", annotation.get("filename", number)), annotation.get("label")
        if not isinstance(name, str | int) or type(label) not in (int, str) or (type(label) is int and label < 0):
            raise InputError(f"{path}: annotation {number} needs a name in frame_dir, and one class in label")
        names.add(name := str(name))
        in_ntu = ntu.NAME.match(name)
        beyond_60 = in_ntu and (split or "").startswith("ntu60-") and int(in_ntu[1]) > ntu.LAST_SETUP_OF_60
        if beyond_60 or (sides is not None and name not in sides):
            continue
        subject, recording = ntu.provenance(name) or (None, None)
        label = f"A{label + 1:03}" if in_ntu and isinstance(label, int) else str(label)
        read = functools.partial(_read, f"{path}[{name}]", annotation)
        entries.append(Entry(name, label, ("skeleton",), read, subject, recording, sides[name] if sides else None))
    unknown = [name for name in sides or () if name not in names]
    if sides is not None and (lost := set(sides.values()) - {e.split for e in entries}):
        example = next((name for name in unknown if sides[name] in lost), "any")
        raise InputError(f"{path}: no clip of the {min(lost)} split has an annotation; no frame_dir is {example!r}")
    notes = [f"{len(unknown):,} clips of the split have no annotation, such as {name}." for name in unknown[:1]]
    if unused := len(annotations) - len(entries):
        notes.append(f"{unused:,} annotations are not in this split.")
    first = unwrapped(annotations[0].get("keypoint"))
    is_ntu_3d = (
        isinstance(first, np.ndarray) and first.shape[-2:] == (25, 3) and all(entry.subject for entry in entries)
    )
    clip_format = ntu.FORMAT if is_ntu_3d else None
    return Catalogue("pickle", entries, split_rule=rule, format=clip_format, persons=2, skips_empty=True, notes=notes)


KIND = DatasetKind("a pyskl .pkl", lambda place: place.packed_file(".pkl", ".pickle"), _catalogue)
