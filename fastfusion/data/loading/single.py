"""Single files and arrays, outside any dataset: for prediction, and for data that is already in memory."""

import dataclasses
import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastfusion.data.cleaning.actors import find_bodies
from fastfusion.data.cleaning.guess_format import settle_format
from fastfusion.data.cleaning.inertial import fit_inertial
from fastfusion.data.cleaning.skeleton import fit_skeleton
from fastfusion.data.core.catalogue import Catalogue, Entry
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.limits import MAX_PERSONS, check_shape
from fastfusion.data.core.options import MODALITIES, LoadOptions
from fastfusion.data.core.recording import RawClip, Recording, user_array
from fastfusion.data.core.sources import Source, Video
from fastfusion.data.formats.registry import FileReader
from fastfusion.data.formats.signals import Signal, combine
from fastfusion.data.loading.assembly import ClipsBuilder, assemble
from fastfusion.data.loading.dataset import Clips, Dataset
from fastfusion.errors import InputError
from fastfusion.files import counted
from fastfusion.settings import check_choice

File = str | os.PathLike[str]
Part = File | Sequence[File] | np.ndarray | Recording | Video

_FRAMES_APART = 150  # longer than a window of most actions


def read_skeleton(path: File, layout: str | None = None) -> np.ndarray:
    """One file, or one folder of per-frame files, as float32 [P,T,V,C]: as recorded, with NaN for empty cells.

    UTD-MHAD's joints come in kinect20's order, an NTU file gives its one or two actors, and tracks come most
    prominent first. A table without column names needs `layout` unless it has 17, 20, 25 or 33 joints.
    """
    recording = FileReader.of(LoadOptions(layout=layout)).skeleton(Source(Path(path)))
    if recording.tracks is None:
        return recording.values if recording.values.flags.writeable else recording.values.copy()
    channels = recording.channels or "xyzc"[: recording.values.shape[-1]]
    return _untangled(recording.with_channels(channels), ClipFormat.min_confidence)


def read_recording(path: File | Sequence[File], format: ClipFormat, modality: str = "skeleton") -> np.ndarray:
    """A long recording, raw: [P,T,V,C], or [T,C] of inertial data. Slices of it along T suit `read_clips`.

    Bystanders are kept, so that each slice is searched for its own actors, as the spans of a manifest are.
    """
    check_choice("modality", modality, ("skeleton", "inertial"))
    recording = getattr(FileReader.of(format).clip({modality: _sources(path)}, [modality]), modality)
    if modality == "inertial":
        return fit_inertial(recording, format)
    recording = fit_skeleton(recording, format)
    return (
        np.array(recording.values) if recording.tracks is None else _untangled(recording, format.confidence_threshold)
    )


def read_clips(clips: Iterable[Mapping[str, Part] | Part], format: ClipFormat | None = None, **options: Any) -> Clips:
    """Cleans raw clips exactly as `load` does.

    Args:
        clips: each maps modalities to a file or an array; inertial data may also be several files, and rgb a
            `Video`. A bare file or array is a skeleton.
            Skeleton arrays are [T,V,C] or [P,T,V,C], and inertial ones [T,C].
        format: that of the data a model was trained on. Without one it is inferred, with `options` as for `load`.

    Raises:
        NoBodyError: if a skeleton clip shows nobody.
    """
    settings = LoadOptions(**options)
    reader = FileReader.of(format or settings)
    entries = [_entry(number, clip, reader) for number, clip in enumerate(clips)]
    builder = ClipsBuilder(format or settle_format("the clips", Catalogue("clips", entries), MODALITIES, settings))
    for entry in entries:
        builder.append(entry.name, builder.clean(entry.read(entry.modalities)))
    read = builder.finish(trim_persons=not (format or settings.persons))
    if read.skeleton is not None and (stills := np.flatnonzero(read.skeleton.frames == 1)).size:
        read.notes.append(f"{read.names[stills[0]]} is a single frame. For a clip of per-frame files, give its folder.")
    return read


def from_clips(
    clips: Iterable[Mapping[str, Part] | Part],
    labels: Iterable[object],
    subjects: Iterable[object] | None = None,
    format: ClipFormat | None = None,
    **options: Any,
) -> Dataset:
    """A dataset of raw clips, which are given as to `read_clips`. Labels and subjects count as their text.

    It has no test split, so that training holds one out as its recipe says.
    """
    settings, origin = LoadOptions(**options), "the clips"
    reader = FileReader.of(format or settings)
    entries = [_entry(number, clip, reader) for number, clip in enumerate(clips)]
    if not entries:
        raise InputError("no clips were given")
    classes = _as_text("label", labels, len(entries))
    people = [None] * len(entries) if subjects is None else _as_text("subject", subjects, len(entries))
    entries = [
        dataclasses.replace(entry, label=label, subject=subject, recording=entry.name)
        for entry, label, subject in zip(entries, classes, people, strict=True)
    ]
    return assemble(origin, Catalogue("clips", entries), settings, format)


def _as_text(kind: str, values: Iterable[object], clips: int) -> list[str]:
    values = list(values)
    if len(values) != clips:
        raise InputError(f"there are {counted(clips, 'clip')}, but {counted(len(values), kind)}")
    for number, value in enumerate(values):
        if isinstance(value, list | np.ndarray) and np.ndim(value):
            raise InputError(f"clip {number}: its {kind} must be one value, not a row of {len(value)}")
        if value is None or str(value) in ("", "<NA>") or value != value:
            raise InputError(f"clip {number}: has no {kind}")
    return list(map(str, values))


def read_raw(clip: Mapping[str, Part], format: ClipFormat) -> RawClip:
    """One clip as it was recorded, with its clocks. Cuts of its recordings suit `read_clips`."""
    entry = _entry(0, clip, FileReader.of(format))
    return entry.read(entry.modalities)


def _sources(part: File | Sequence[File]) -> list[Source]:
    return [Source(Path(file)) for file in ([part] if isinstance(part, str | os.PathLike) else part)]


def _is_files(part: Part) -> bool:
    first = part[0] if isinstance(part, list | tuple) and part else part
    return isinstance(first, str | os.PathLike)


def _entry(number: int, clip: Mapping[str, Part] | Part, reader: FileReader) -> Entry:
    parts: dict[str, Any] = dict(clip) if isinstance(clip, Mapping) else {"skeleton": clip}
    parts = {modality: part for modality, part in parts.items() if part is not None}
    for modality in parts or [None]:
        check_choice(f"a modality of clip {number}", modality, MODALITIES)
    files = {modality: _sources(part) for modality, part in parts.items() if _is_files(part)}
    if "rgb" in parts and "rgb" not in files and not isinstance(parts["rgb"], Video):
        raise InputError(f"clip {number}: rgb must be a video file")

    def read(modalities: Collection[str]) -> RawClip:
        given = {name: parts[name] for name in modalities if name not in files}
        arrays = [name for name, part in given.items() if not isinstance(part, Recording)]
        if "skeleton" in arrays:
            given["skeleton"] = user_array(f"clip {number}", np.asarray(given["skeleton"]))
        if "inertial" in arrays:
            given["inertial"] = combine(
                [Signal.of_array(f"clip {number}", np.asarray(given["inertial"]), reader.sensor_columns)]
            )
        return dataclasses.replace(reader.clip(files, files.keys() & modalities), **given)

    return Entry(str(next(iter(files.values()))[0]) if files else f"clip {number}", "", parts.keys(), read)


def _untangled(recording: Recording, min_confidence: float) -> np.ndarray:
    """Gives each track a place of its own, most prominent first, with zeros where it is not seen.

    In a long recording, tracks that are far apart in time share a place once all are taken.
    """
    bodies, _ = find_bodies(recording, min_confidence, sys.maxsize, rank=True)
    shape = (min(len(bodies), MAX_PERSONS), *recording.values.shape[1:])
    check_shape(recording.origin, shape)
    values, taken = np.zeros(shape, np.float32), np.zeros(shape[:2], bool)
    for rank, body in enumerate(bodies):
        around = slice(max(body.frames[0] - _FRAMES_APART, 0), body.frames[-1] + _FRAMES_APART)
        for place in [rank] if rank < MAX_PERSONS else np.flatnonzero(~taken[:, around].any(1))[:1]:
            values[place, body.frames], taken[place, body.frames] = body.poses, True
    return values
