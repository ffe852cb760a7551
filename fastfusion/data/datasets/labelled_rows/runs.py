"""One table with a label on every row: its columns of labels and subjects, its runs, and reading a run."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastfusion.data.core.recording import RawClip
from fastfusion.data.core.sources import Source
from fastfusion.data.formats.registry import FileReader
from fastfusion.data.formats.signals import combine
from fastfusion.data.formats.tables.clock import LONGEST_STEP_BACK, row_times
from fastfusion.data.formats.tables.columns import Columns
from fastfusion.data.formats.tables.header import NO_VALUE
from fastfusion.data.formats.tables.modality import modality_of_table
from fastfusion.data.formats.tables.pose_table import pose_columns, read_poses
from fastfusion.data.formats.tables.sensor_table import read_signals, sensor_columns
from fastfusion.data.formats.tables.table import Table
from fastfusion.data.formats.tables.trends import is_steady
from fastfusion.errors import InputError

_PAUSE = 2.0  # seconds, after which one label goes on as another clip
_SUMMARIES = ("total", "sum", "mean", "average")
_NO_LABEL = NO_VALUE - {"none", "na"}  # those may be classes


@dataclass(frozen=True)
class Sheet:
    """A table whose columns were judged as a whole, so that all its runs are read alike."""

    source: Source
    table: Table
    modality: str
    columns: Columns


class Run(NamedTuple):
    """What the rows of a run have in common."""

    label: str
    subject: str
    recording: str
    side: str
    possible_subject: str


def open_sheet(source: Source, name: str, reader: FileReader, table: Table, *, alone: bool = True) -> Sheet:
    """`alone` if no other file of the recording could hold the sensors that the user asks for."""
    modality = reader.modality_by_name(source, name.rpartition(".")[0])
    modality = modality or modality_of_table(table.where(slice(1000)))
    if reader.only_sensors and not table.header and alone:
        modality = "inertial"
    columns = pose_columns(table, reader) if modality == "skeleton" else sensor_columns(table, reader, source.stem)
    return Sheet(source, table, modality, columns)


def names_in(table: Table, column: int | None) -> np.ndarray:
    """A column's cells, in which 1 and 1.0 are the same, with "" for no value."""
    texts = [""] * len(table.rows) if column is None else table.texts(column)
    names = {text: re.sub(r"^(-?[0-9]+)\.0*$", r"\1", unicodedata.normalize("NFC", text)) for text in set(texts)}
    names |= {text: "" for text in names if text.lower() in _NO_LABEL}
    return np.array([names[text] for text in texts], object)


def _changes(names: np.ndarray) -> np.ndarray:
    return np.asarray(names[1:] != names[:-1])


def label_and_subject(sheet: Sheet) -> tuple[int | None, int | None]:
    """Their columns. Among unnamed ones, words are the labels and a number that changes less often is the subject."""
    table, roles = sheet.table, sheet.columns.roles
    labels = [column for column in roles.get("label", ()) if any(names_in(table, column))]
    subject = sheet.columns.first("subject")
    if subject is None and (track := sheet.columns.first("track")) is not None:
        # People who follow one another are not the bodies of one scene.
        people = names_in(table, track)
        in_blocks = _changes(people).sum() < len(set(people)) < len(people) / 2
        subject = track if in_blocks and table.name(track).lower().startswith("person") else None
    if not labels:
        labels = roles.get("unnamed", [])
        worded = [column for column in labels if table.holds_words(column)]
        if len(labels) == 2 and len(worded) == 1 and subject is None:
            number = next(column for column in labels if column not in worded)
            if _changes(names_in(table, number)).sum() <= _changes(names_in(table, worded[0])).sum():
                labels, subject = worded, number
        elif len(labels) > 1:
            raise _doubt(table, labels)
    # A class may be given twice, as a number and as a word.
    each = [names_in(table, column) for column in labels]
    if len(set(zip(*each, strict=True))) > min(map(len, map(set, each)), default=0):
        raise _doubt(table, labels)
    return max(labels, key=table.holds_words, default=None), subject


def _doubt(table: Table, columns: list[int]) -> InputError:
    return InputError(
        f"{table.origin}: which of the columns {' and '.join(map(table.name, columns))} holds the labels? "
        "Set data.label_column, and data.subject_column if another says who performs"
    )


def _check_labels(table: Table, column: int, labels: np.ndarray) -> None:
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(labels):
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise table.error(int((labels == name).argmax()), column, f"{name!r} is also written {other!r}; use one")
    if labels[-1].lower() in _SUMMARIES and labels[-1] not in labels[:-1]:
        raise table.error(-1, column, "the last row sums up the others; remove it")


def find_runs(sheet: Sheet, label: int, subject: int | None) -> tuple[list[tuple[Run, np.ndarray]], list[np.ndarray]]:
    """Each run with its rows, and the rows of each take: a stretch without a break, whatever its labels.

    Both end where the clock pauses or starts again.
    """
    table, columns = sheet.table, sheet.columns
    # A file's name on each row is that of a frame, and does not set it apart from its neighbours.
    sessions = filter(is_steady, (names_in(table, column) for column in columns.roles.get("recording", ())))
    recordings = functools.reduce(lambda first, second: first + "/" + second, sessions, names_in(table, None))
    facts = [names_in(table, label), names_in(table, subject), recordings, names_in(table, columns.first("split"))]
    _check_labels(table, label, facts[0])
    times, frame = row_times(table, columns, of_poses=sheet.modality == "skeleton"), columns.first("frame")
    frames = None if frame is None or "joint" in columns.roles else table.numbers([frame])[:, 0]

    rows, tracks = np.arange(len(table.rows)), names_in(table, columns.first("track"))
    moments = frames if times is None else times
    ends = np.zeros(len(rows) - 1, bool)
    if moments is not None and (~_changes(moments) & _changes(tracks) & _changes(facts[0])).any():
        rows = np.argsort(tracks.astype(str), kind="stable")  # each body has labels of its own
        ends |= _changes(tracks[rows])
    if frames is not None:
        ends |= np.diff(frames[rows]) < 0
    if times is not None and len(steps := np.diff(times[rows])):
        ends |= (steps < -LONGEST_STEP_BACK) | (steps > max(_PAUSE, 10 * np.median(steps)))
    breaks = ends.copy()
    for names in facts[1:]:
        ends |= _changes(names[rows])
    takes = _takes(rows, ends, breaks, facts[0], facts[1])
    ends |= _changes(facts[0][rows])
    if sheet.modality == "inertial" and 2 * ends.sum() > len(rows):
        raise table.error(1, label, "most runs of one label are a single row; are the rows shuffled?")
    starts = np.flatnonzero(np.r_[True, ends])
    others = _possible_subjects(sheet, facts[0], rows, ends) if subject is None else [""] * len(starts)
    parts = zip(np.split(rows, starts[1:]), others, strict=True)
    runs = [(Run._make([*(names[part[0]] for names in facts), other]), part) for part, other in parts]
    return [(run, part) for run, part in runs if run.label], takes


def _takes(
    rows: np.ndarray, ends: np.ndarray, breaks: np.ndarray, labels: np.ndarray, subjects: np.ndarray
) -> list[np.ndarray]:
    """The rows, parted at `ends`. Rows between actions often have no trial or subject of their own, so a piece without
    any label stays with its neighbours, unless the clock `breaks` there or they are another subject's."""
    starts = np.flatnonzero(np.r_[True, ends])
    labelled = np.logical_or.reduceat(labels[rows] != "", starts)
    kept, owner = [], ""
    for piece, start in enumerate(starts):
        subject = subjects[rows[start]]
        is_other = bool(owner and subject) and subject != owner
        if piece and (breaks[start - 1] or is_other or labelled[piece - 1 : piece + 1].all()):
            kept.append(start)
            owner = ""
        owner = owner or subject
    return np.split(rows, kept)


def _possible_subjects(sheet: Sheet, labels: np.ndarray, rows: np.ndarray, ends: np.ndarray) -> list[str]:
    """For each run, its cells in the unused columns that could tell people apart, whatever they are called.

    Such a column changes only between runs, and each of its values occurs with several labels.
    """
    first_rows, telling = rows[np.r_[True, ends]], []
    for column in (column for role in ("note", "track", "unnamed") for column in sheet.columns.roles.get(role, ())):
        cells = sheet.table.rows[:, column]
        if not (_changes(cells[rows]) & ~ends).any() and all(cells := cells[first_rows]):
            classes = Counter(cell for cell, _ in set(zip(cells, labels[first_rows], strict=True)))
            if min(classes.values()) > 1:
                telling.append([f"{sheet.table.name(column)}={cell.strip()}" for cell in cells])
    return [" ".join(cells[run] for cells in telling) for run in range(len(first_rows))]


def read_run(
    reader: FileReader,
    sheet_of: Callable[[str], Sheet],
    parts: list[tuple[str, np.ndarray]],
    modalities: Collection[str],
) -> RawClip:
    """`parts` are the run's rows in each of the recording's files."""
    poses, signals = [], []
    for name, rows in parts:
        if (sheet := sheet_of(name)).modality not in modalities:
            continue
        table = sheet.table.part(rows)
        if sheet.modality == "skeleton":
            poses.append(read_poses(table, sheet.columns, reader))
        else:
            signals += read_signals(table, sheet.columns, sheet.source.stem)
    if len(poses) > 1:
        raise InputError(f"{poses[0].origin} and {poses[1].origin}: a clip can have only one skeleton file")
    return RawClip(poses[0] if poses else None, combine(signals, reader.inertial_rate) if signals else None)
