"""The unbroken stretches of rows that the runs of a table are cut from, with the rows that have no label."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import numpy as np

from fastfusion.data.core.catalogue import Whole
from fastfusion.data.core.recording import RawClip, Recording
from fastfusion.data.datasets.labelled_rows.runs import Sheet, read_run
from fastfusion.data.formats.registry import FileReader
from fastfusion.data.formats.tables.clock import row_times
from fastfusion.data.splits import linked

Parts = list[tuple[str, np.ndarray]]
"""A clip's rows in each of the recording's files."""

_ROUNDING = 1e-4


def name_of(parts: Parts) -> str:
    name, rows = parts[0]
    return f"{name}[{rows[0]}:{rows[-1] + 1}]"


def wholes_of(
    reader: FileReader, sheet_of: Callable[[str], Sheet], clips: list[Parts], takes: Mapping[str, list[np.ndarray]]
) -> list[Whole]:
    """Each clip's take. Those of several files are one if they share a clip."""
    take_of_row = {
        name: np.repeat(np.arange(len(own)), list(map(len, own)))[np.argsort(np.concatenate(own))]
        for name, own in takes.items()
    }
    keys = [[(name, int(take_of_row[name][rows[0]])) for name, rows in parts] for parts in clips]
    leaders, members = linked(keys), defaultdict(list)
    for clip, leader in enumerate(leaders):
        members[leader].append(clip)
    wholes = {}
    for leader, group in members.items():
        used = sorted({key for clip in group for key in keys[clip]})
        rows = {name: [takes[name][take] for file, take in used if file == name] for name in takes}
        parts = [(name, np.concatenate(own)) for name, own in rows.items() if own]
        wholes[leader] = functools.partial(_read, reader, sheet_of, parts, [clips[clip] for clip in group])
    return [wholes[leader] for leader in leaders]


def _read(
    reader: FileReader, sheet_of: Callable[[str], Sheet], take: Parts, clips: list[Parts], modalities: Collection[str]
) -> tuple[RawClip, dict[str, tuple[int, int]]]:
    whole = read_run(reader, sheet_of, take, modalities)
    main, modality = (whole.skeleton, "skeleton") if whole.skeleton else (whole.inertial, "inertial")
    assert main
    bounds = {}
    # The main modality's files come last, so the others place only the clips that those lack.
    for name, rows in sorted(take, key=lambda part: sheet_of(part[0]).modality == modality):
        frames = np.zeros((rows.max() - rows.min() + 1, 2), int)
        frames[rows - rows.min()] = _frames_of_rows(sheet_of(name), rows, main)
        for parts in clips:
            if (own := dict(parts).get(name)) is not None:
                first, last = frames[own[[0, -1]] - rows.min()]
                bounds[name_of(parts)] = int(first[0]), int(last[1])
    return whole, bounds


def _frames_of_rows(sheet: Sheet, rows: np.ndarray, recording: Recording) -> np.ndarray:
    """[rows, 2]: the first frame of the recording that each row gave, and the one after its last."""
    table, frame = sheet.table.part(rows), sheet.columns.first("frame")
    times = row_times(table, sheet.columns, of_poses=sheet.modality == "skeleton")
    if times is not None and recording.times is not None:
        first = np.searchsorted(recording.times, np.maximum.accumulate(times) - _ROUNDING)
    elif frame is not None and recording.frame_numbers is not None:
        first = np.searchsorted(recording.frame_numbers, table.numbers([frame])[:, 0] - _ROUNDING)
    else:
        first = np.arange(len(rows)) * recording.frames // len(rows)
    return np.stack([first, np.append(first[1:], recording.frames)], 1)
