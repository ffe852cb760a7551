"""All clips in one array, with their labels in another: X_train.npy and y_train.npy, loose or in an .npz file."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from fastfusion.data.core.catalogue import Catalogue, Entry, choose_split
from fastfusion.data.core.recording import RawClip
from fastfusion.data.core.sources import Source, members
from fastfusion.data.datasets.benchmarks import ctr_gcn
from fastfusion.data.datasets.kind import DatasetKind, Place
from fastfusion.data.datasets.sides import describe_sides, side_named
from fastfusion.data.datasets.stacks.axes import Axes, settle_axes
from fastfusion.data.formats import npy
from fastfusion.data.formats.names import words
from fastfusion.data.splits import linked
from fastfusion.errors import InputError

# A later word outweighs an earlier one, as in y_data.
_ROLES = {
    **dict.fromkeys(("x", "data"), "clips"),
    **dict.fromkeys(("y", "label", "labels", "target", "targets"), "labels"),
    **dict.fromkeys(("subject", "subjects", "groups"), "subjects"),
}
_FEWEST_ROWS, _FEWEST_VALUES = 3, 12  # that two clips do not share by chance


@dataclasses.dataclass(frozen=True)
class _Stack:
    side: str | None
    clips: Source
    labels: Source | None = None
    subjects: Source | None = None


def _stacks(sources: Collection[Source]) -> list[_Stack]:
    """Arrays belong together if they share a folder, and their names differ only in the word for their role."""
    groups: dict[tuple[str, ...], dict[str, Source]] = defaultdict(dict)
    for source in sources:
        name = words(source.stem) if source.suffix == ".npy" else []
        if roles := [role for word, role in _ROLES.items() if word in name]:
            rest = [word for word in name if word not in _ROLES]
            groups[source.folder, source.folder_name, *rest][roles[-1]] = source
    return [
        _Stack(next(filter(None, map(side_named, reversed(key[1:]))), None), **roles)
        for key, roles in groups.items()
        if "clips" in roles
    ]


def _beside(path: Path) -> list[Path]:
    """An array that is given alone has its labels in the same folder."""
    return sorted(path.parent.glob("*.npy")) if path.suffix == ".npy" and _stacks([Source(path)]) else []


def _find(place: Place) -> list[_Stack]:
    if packed := place.packed_file(".npz"):
        stacks = _stacks(members([packed.path]))
        if any(stack.clips.stem == "x_train" and ctr_gcn.has_ntu_rows(stack.clips) for stack in stacks):
            return []
    elif place.file:
        stacks = [s for s in _stacks([*map(Source, _beside(place.path))]) if s.clips == place.file]
    else:
        # Beside class folders, such arrays are a copy. Within them, x.npy and y.npy are axes.
        if place.is_unpacked and not all(side_named(source.folder_name) for source in place.clips_in_folders):
            return []
        stacks = _stacks(place.tree.values())
    return stacks if any(stack.labels for stack in stacks) else []


def _recordings(labels: list[str], rows: npy.Rows, axes: Axes) -> list[int]:
    """For each clip, the first of the windows of its class that it overlaps with, in whatever order they are stored.

    They must stay in one split. The search that all datasets get needs longer overlaps than short windows have.
    """
    length, width = axes.by_time(rows[0]).shape
    span = max(_FEWEST_ROWS, -(-_FEWEST_VALUES // width))

    def stretches(label: str, clip: np.ndarray) -> Iterator[tuple[str, int]]:
        return ((label, hash(clip[start : start + span].tobytes())) for start in range(length - span + 1))

    openings: set[tuple[str, int]] = set()
    for label, clip in zip(labels, map(axes.by_time, rows), strict=True):
        if (clip[1:] != clip[:-1])[: span - 1].any(1).all():  # stillness recurs by chance
            openings.update(itertools.islice(stretches(label, clip), 1))
    clips = zip(labels, map(axes.by_time, rows), strict=True)
    return linked(openings.intersection(stretches(label, clip)) for label, clip in clips)


def _column(source: Source, rows: npy.Rows) -> list[str]:
    values = [str(value) for value in npy.read_labels(source).tolist()]
    if len(values) != len(rows):
        raise InputError(f"{source}: has {len(values):,} rows, but {rows.source.name} has {len(rows):,}")
    return values


def _catalogue(place: Place, found: list[_Stack]) -> Catalogue:
    choose_split(place.path, place.split)
    stacks = sorted((stack for stack in found if stack.labels), key=lambda stack: stack.side != "train")
    if len({stack.side for stack in stacks}) < len(stacks):
        names = ", ".join(stack.clips.name for stack in stacks[:4])
        raise InputError(f"{place.path}: holds several datasets ({names}); put one's arrays in a folder of their own")
    opened = [npy.Rows(stack.clips, place.open_files.enter_context(stack.clips.open())) for stack in stacks]
    axes = settle_axes(opened[0], place.reader, place.options.modalities)

    def read(rows: npy.Rows, number: int, _modalities: Collection[str]) -> RawClip:
        return axes.clip(f"{rows.source}[{number}]", rows[number])

    entries = []
    for stack, rows in zip(stacks, opened, strict=True):
        assert stack.labels
        labels, subjects = _column(stack.labels, rows), stack.subjects and _column(stack.subjects, rows)
        side = stack.side if len(stacks) > 1 else None
        name = f"{side}/{stack.clips.stem}" if side else stack.clips.stem
        starts = _recordings(labels, rows, axes) if side != "test" else range(len(rows))
        for number, (label, start) in enumerate(zip(labels, starts, strict=True)):
            subject, own = subjects[number] if subjects else None, functools.partial(read, rows, number)
            entries.append(Entry(f"{name}[{number}]", label, (axes.modality,), own, subject, f"{name}[{start}]", side))
    entries, rule = describe_sides(place.path, entries, "arrays' names")
    notes = [f"{stacks[0].clips.name} is read as [clips, {', '.join(axes.stored)}]."]
    notes += [f"{stack.clips.name} has no labels, and was ignored." for stack in found if not stack.labels]
    return Catalogue("clips", entries, split_rule=rule, notes=notes)


KIND = DatasetKind("arrays X and y", _find, _catalogue, side_files=_beside)
