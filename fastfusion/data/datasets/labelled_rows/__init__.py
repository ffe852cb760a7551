"""Tables with a label on every row. Each run of rows with one label is a clip."""

import contextlib
import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np

from fastfusion.data.core.catalogue import Catalogue, Entry, choose_split, natural_order
from fastfusion.data.core.sources import Source
from fastfusion.data.datasets.folders import SUBJECT_FOLDER, is_paperwork, without_modality
from fastfusion.data.datasets.kind import DatasetKind, Place
from fastfusion.data.datasets.labelled_rows.runs import (
    Run,
    Sheet,
    find_runs,
    label_and_subject,
    names_in,
    open_sheet,
    read_run,
)
from fastfusion.data.datasets.labelled_rows.takes import name_of, wholes_of
from fastfusion.data.datasets.sides import describe_sides, side_named
from fastfusion.data.formats.names import MODALITY_WORDS, sensor_rank
from fastfusion.data.formats.registry import FileReader
from fastfusion.data.formats.tables.columns import BY_FOLDER, is_named, pick, sort_columns
from fastfusion.data.formats.tables.table import SUFFIXES, read_table
from fastfusion.errors import InputError

_FILES_EXAMINED = 3


def _labels_in(source: Source, name: str, reader: FileReader) -> tuple[set[str], bool]:
    """The labels that a table holds or may hold, and whether a name says that they are labels."""
    table, columns, named = None, [], False
    with contextlib.suppress(InputError):
        head = read_table(source, head_only=True)
        has_unnamed = not all(is_named(head, column) for column in range(head.width))
        if columns := sort_columns(head, reader).roles.get("label", []):
            table, named = read_table(source), True
        elif has_unnamed and "unnamed" in open_sheet(source, name, reader, head).columns.roles:
            sheet = open_sheet(source, name, reader, read_table(source))
            table, columns = sheet.table, sheet.columns.roles.get("unnamed", [])
    return max((set(names_in(table, column)) - {""} for column in columns if table), key=len, default=set()), named


def _is_modality(word: str) -> bool:
    return any(pattern.fullmatch(word) for pattern in MODALITY_WORDS.values())


def _find(place: Place) -> dict[str, Source] | None:
    """The tables, unless their folders give the classes."""
    files = {place.file.name: place.file} if place.file else place.tree
    files = {name: source for name, source in files.items() if place.file or not is_paperwork(name, source)}
    tables = {name: source for name, source in files.items() if source.suffix in SUFFIXES}
    chosen = place.reader.label_column
    if chosen == BY_FOLDER or 3 * len(tables) < sum(s.suffix in place.reader.suffixes for s in files.values()):
        return None
    if chosen:
        return tables
    sample = [
        _labels_in(tables[name], name, place.reader) for name in list(tables)[:: len(tables) // _FILES_EXAMINED + 1]
    ]
    labels = set().union(*(found for found, _ in sample))
    folders = {
        tuple(f for f in name.split("/")[:-1] if not (side_named(f) or _is_modality(f) or SUBJECT_FOLDER.fullmatch(f)))
        for name in tables
    }
    if len(folders) < 2:
        surely_labels = folders == {()} and any(found and named for found, named in sample)
        return tables if surely_labels or len(labels) > 1 else None
    named_after_labels = {label.casefold() for label in labels} & {f.casefold() for f in itertools.chain(*folders)}
    if 2 * sum(len(found) > 1 for found, _ in sample) > len(sample) and not named_after_labels:
        raise InputError(
            f"{place.path}: the classes could be the folders, or the labels in the tables' rows "
            f'({", ".join(sorted(labels)[:4])}). Set data.label_column to "{BY_FOLDER}", or to their column'
        )
    return None


def _catalogue(place: Place, tables: dict[str, Source]) -> Catalogue:
    choose_split(place.path, place.split)
    # The files of one recording differ only in the word that names their modality or sensor.
    recordings: dict[str, list[str]] = defaultdict(list)
    for name in sorted(tables, key=lambda name: (sensor_rank(tables[name].stem), natural_order(name))):
        recordings[without_modality(name, or_rate=True)].append(name)

    @functools.lru_cache(maxsize=max(map(len, recordings.values())))
    def sheet_of(name: str) -> Sheet:
        alone = len(recordings[without_modality(name, or_rate=True)]) == 1
        return open_sheet(tables[name], name, place.reader, read_table(tables[name]), alone=alone)

    entries: list[Entry] = []
    notes: dict[str, str] = {}
    faults = {}
    for names in recordings.values():
        try:
            entries += _entries(names, sheet_of, place.reader, notes)
        except InputError as error:
            faults[names[0]] = str(error)
    if not entries:
        unlabelled = f"{place.path}: no row has a label; data.label_column can name their column"
        raise InputError(next(iter(faults.values()), unlabelled))
    entries, rule = describe_sides(place.path, entries, "tables")
    entries += [dataclasses.replace(entries[0], name=name).refused(fault) for name, fault in faults.items()]
    return Catalogue("clips", entries, split_rule=rule, notes=list(notes.values()))


def _entries(
    names: list[str], sheet_of: Callable[[str], Sheet], reader: FileReader, notes: dict[str, str]
) -> list[Entry]:
    """The clips of one recording, whose files are joined run by run. `notes` gains the first note of each kind."""
    clips: dict[tuple[Run, int], list[tuple[str, np.ndarray]]] = defaultdict(list)
    takes = {}
    for name in names:
        sheet = sheet_of(name)
        pick(sheet.table, "label_column", filter(None, [reader.label_column]))
        pick(sheet.table, "subject_column", filter(None, [reader.subject_column]))
        label, subject = label_and_subject(sheet)
        if label is None:
            notes.setdefault("ignored", f"Tables without labels were ignored, such as {name}.")
            continue
        who = "" if subject is None else f", and the subjects are in column {sheet.table.name(subject)}"
        notes.setdefault("columns", f"Each run of one label in column {sheet.table.name(label)} is a clip{who}.")
        seen = Counter[Run]()
        runs, takes[name] = find_runs(sheet, label, subject)
        for run, rows in runs:
            seen[run] += 1
            clips[run, seen[run]].append((name, rows))
    entries = []
    wholes = wholes_of(reader, sheet_of, list(clips.values()), takes)
    for ((run, _), parts), whole in zip(clips.items(), wholes, strict=True):
        name, _ = parts[0]
        entries.append(
            Entry(
                name_of(parts),
                run.label,
                {sheet_of(file).modality for file, _ in parts},
                functools.partial(read_run, reader, sheet_of, parts),
                subject=run.subject or None,
                recording="/".join(
                    filter(None, (names[0], run.subject, run.possible_subject, run.recording, run.side))
                ),
                split=_side(sheet_of(name).source, name, run.side),
                possible_subject=run.possible_subject,
                whole=whole,
            )
        )
    return entries


def _side(source: Source, name: str, cell: str) -> str | None:
    """By the split column, or else by a folder or a file that is called train or test."""
    if cell and not side_named(cell):
        raise InputError(f"{source}: the split {cell!r} is not train, val or test")
    return next(filter(None, map(side_named, [cell, *name.split("/")[:-1], source.stem])), None)


KIND = DatasetKind("tables with a label on every row", _find, _catalogue)
