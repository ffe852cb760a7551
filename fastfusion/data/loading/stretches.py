"""The whole recordings that a dataset's clips were cut from, with the time between the clips."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastfusion.data.core.catalogue import Entry, Whole
from fastfusion.data.core.options import LoadOptions
from fastfusion.data.core.recording import Recording
from fastfusion.data.core.sources import files_under
from fastfusion.data.formats.durations import check_durations
from fastfusion.data.loading.cache import cache_folder
from fastfusion.data.loading.dataset import Dataset
from fastfusion.data.loading.load import open_catalogue
from fastfusion.data.loading.provenance import source_of
from fastfusion.errors import InputError


@dataclass(frozen=True, eq=False)
class Stretch:
    """The frames from `first` up to `last` of a recording, all on one side of the split.

    Attributes:
        tracks: each modality's whole recording, as it was read. Frames count in the first.
        clips: the dataset's clips that lie here, in the order of time.
        bounds: [clips, 2], each one's first frame and the one after its last. They do not overlap.
    """

    name: str
    subject: str
    tracks: dict[str, Recording]
    first: int
    last: int
    clips: np.ndarray
    bounds: np.ndarray


def read_stretches(
    dataset: Dataset, clips: np.ndarray, options: LoadOptions, modalities: Collection[str]
) -> list[Stretch]:
    """The recordings around `clips`, in those of `modalities` that they have. Each must have the first.

    Where a recording also holds other clips, it is divided halfway to them, so that no frame is on two sides of a split
    and no action passes for idle time. A clip that is a whole file is a stretch of its own.
    """
    path, chosen = Path(dataset.origin), defaultdict(list)
    for clip in clips.tolist():
        chosen[dataset.names[clip]].append(clip)
    with open_catalogue(path, files_under(path, skip=cache_folder()), options, dataset.format) as catalogue:
        if not any(entry.whole for entry in catalogue.entries):
            raise InputError(
                f"{path}: holds clips that are already cut. A timeline needs whole recordings: "
                "a manifest with start and end columns, or tables with a label on every row"
            )
        groups: dict[Whole | str, list[Entry]] = defaultdict(list)
        for entry in catalogue.entries:
            groups[entry.whole or entry.name].append(entry)
        wanted = (entries for entries in groups.values() if any(entry.name in chosen for entry in entries))
        return [stretch for entries in wanted for stretch in _stretches(dataset, entries, chosen, modalities)]


def _stretches(
    dataset: Dataset, entries: list[Entry], chosen: dict[str, list[int]], modalities: Collection[str]
) -> Iterator[Stretch]:
    name, main = source_of(entries[0].name), next(iter(modalities))
    held = [modality for modality in modalities if any(modality in entry.modalities for entry in entries)]
    if main not in held:
        raise InputError(
            f"{dataset.origin}: {name} has no {main}, which sets a timeline's time; "
            "set data.complete_only=true, or leave it out of data.modalities"
        )
    raw, bounds = entries[0].whole(held) if entries[0].whole else (entries[0].read(held), {})
    check_durations(raw)
    tracks = {modality: getattr(raw, modality) for modality in held}
    bounds = bounds or {entries[0].name: (0, tracks[main].frames)}
    for entry in entries:
        if len({dataset.labels[clip] for clip in chosen.get(entry.name, ())}) > 1:
            raise InputError(f"{dataset.origin}: {entry.name} has two labels, and a timeline has one at a time")
    names = sorted((name for name in bounds if bounds[name][0] < bounds[name][1]), key=bounds.__getitem__)
    frames = _apart(dataset.origin, names, np.array([bounds[name] for name in names]).reshape(-1, 2))
    borders = np.r_[0, (frames[:-1, 1] + frames[1:, 0]) // 2, tracks[main].frames].tolist()
    for is_chosen, group in itertools.groupby(range(len(names)), lambda row: names[row] in chosen):
        if is_chosen:
            rows = list(group)
            clips = np.array([chosen[names[row]][0] for row in rows])
            subject = "" if dataset.subjects is None else str(dataset.subjects[clips[0]])
            yield Stretch(name, subject, tracks, borders[rows[0]], borders[rows[-1] + 1], clips, frames[rows])


def _apart(origin: str, names: list[str], bounds: np.ndarray) -> np.ndarray:
    """Neighbours that overlap a little, as labels drawn by hand do, meet halfway."""
    overlaps, lengths = bounds[:-1, 1] - bounds[1:, 0], bounds[:, 1] - bounds[:, 0]
    for row in np.flatnonzero(2 * overlaps >= np.minimum(lengths[:-1], lengths[1:]))[:1]:
        raise InputError(f"{origin}: {names[row]} and {names[row + 1]} overlap, and a timeline has one label at a time")
    rows = np.flatnonzero(overlaps > 0)
    bounds[rows, 1] = bounds[rows + 1, 0] = bounds[rows + 1, 0] + overlaps[rows] // 2
    return bounds
