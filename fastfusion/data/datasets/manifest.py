"""A user's clips listed in a table: a label and a path for each modality, and perhaps a subject, split and span."""

import contextlib
import functools
import math
import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from pathlib import Path

import numpy as np

from fastfusion.data.core.catalogue import Catalogue, Entry, choose_split
from fastfusion.data.core.recording import RawClip
from fastfusion.data.core.sources import Source
from fastfusion.data.datasets.folders import without_modality
from fastfusion.data.datasets.kind import DatasetKind, Place
from fastfusion.data.datasets.sides import describe_sides, side_named
from fastfusion.data.datasets.spans import Span
from fastfusion.data.formats.names import PERSON_WORDS, SENSOR_WORD, SENSORS, sensor_rank, words
from fastfusion.data.formats.registry import FileReader
from fastfusion.data.formats.tables.flat_rows import NARROWEST_SKELETON
from fastfusion.data.formats.tables.table import SUFFIXES, Table, read_table
from fastfusion.data.splits import linked, plain_number
from fastfusion.errors import InputError

_COLUMNS = {
    "label": r"label|class|action|activity",
    "skeleton": r"(skeleton|pose|keypoints)(path|file)?",
    "inertial": rf"(inertial|imu|{SENSOR_WORD.pattern})(path|file)?",
    "rgb": r"(rgb|video)(path|file)?",
    "path": r"path|file|filename|filepath",
    "subject": r"(subject|participant|performer|person|user)(id|name|number|no|code)?",
    "split": r"split|subset|set",
    "recording": r"recording(id)?",
    "start": r"start(frame|time|s|sec|seconds)?",
    "end": r"(end|stop)(frame|time|s|sec|seconds)?",
}
_FILE_COLUMNS = ("skeleton", "inertial", "rgb", "path")

Files = tuple[tuple[str, tuple[Source, ...]], ...]


def _roles(header: Iterable[str]) -> dict[str, list[int]]:
    """The columns with each role. Those with none are under ""."""
    roles, names = defaultdict(list), list(header)
    for column, name in enumerate(names):
        key = "".join(words(name))
        roles[next((role for role, pattern in _COLUMNS.items() if re.fullmatch(pattern, key)), "")].append(column)
    people = [c for c in roles.get("", ()) if re.fullmatch(rf"({PERSON_WORDS})(id)?", "".join(words(names[c])))]
    if people and "subject" not in roles:
        roles["subject"].append(roles[""].pop(roles[""].index(people[0])))
    return dict(roles)


def _has_manifest_columns(source: Source) -> bool:
    with contextlib.suppress(InputError):
        return _names_files(read_table(source, head_only=True))
    return False


def _names_files(head: Table) -> bool:
    roles = _roles(head.header or ())
    narrow = len(roles.get("", ())) < NARROWEST_SKELETON
    return "label" in roles and any(role in roles for role in _FILE_COLUMNS) and narrow


def _find_among(place: Place, files: Mapping[str, Source], depth: int) -> Source | None:
    tables = [source for name, source in files.items() if name.count("/") <= depth and source.suffix in SUFFIXES]
    called_so = [source for source in tables if source.stem.lower() == "manifest"]
    return place.only("manifests", called_so or list(filter(_has_manifest_columns, tables)))


def _find(place: Place) -> Source | None:
    if not (source := place.file) or source.suffix not in SUFFIXES:
        return _find_among(place, place.loose, depth=0)
    if source.stem.lower() == "manifest":
        return source
    # A list of files whose columns have other names is taken too, so that the error says what they must be.
    head = read_table(source, head_only=True)
    has_paths = any(re.search(r"\.[a-z]{2}[a-z0-9]+$", cell.strip(), re.IGNORECASE) for cell in head.rows[-1])
    return source if _names_files(head) or (has_paths and head.width <= NARROWEST_SKELETON) else None


class _Manifest:
    def __init__(self, source: Source, reader: FileReader, archived: Collection[Source]) -> None:
        self.source, self.archived = source, archived
        self.table = table = read_table(source)
        self._modality = functools.cache(
            lambda file: reader.modality_by_name(file, file.stem) or reader.modality_by_contents(file) or "skeleton"
        )
        self.header = table.header or []
        self.roles = _roles(self.header)
        self._located = functools.cache(self._locate)
        self._file_columns = [
            (role, column)
            for role in _FILE_COLUMNS
            for column in sorted(self.roles.get(role, ()), key=lambda column: sensor_rank(self.header[column]))
        ]
        if "label" not in self.roles or not any(role in self.roles for role in _FILE_COLUMNS):
            raise InputError(
                f"{source}: a manifest's first row must name the columns label and skeleton, inertial or rgb; "
                f"it has {', '.join(self.header or table.rows[0])[:200]}"
            )
        for role, columns in self.roles.items():
            if role not in ("", "inertial") and len(columns) > 1:
                raise InputError(
                    f"{source}: the columns {' and '.join(self.header[c] for c in columns)} both give the {role}"
                )
        if ("start" in self.roles) != ("end" in self.roles):
            raise InputError(f"{source}: a start column needs an end column, and the reverse")
        for row, cells in enumerate(table.rows):
            if [cell.strip() for cell in cells] == self.header:
                raise table.error(row, 0, "the header is repeated")

    def names(self, role: str, *, required: bool = True) -> list[str | None]:
        """A column of names as they are written, but for a spreadsheet's 1.0. Two spellings of one are refused."""
        if role not in self.roles or not (required or any(self.table.texts(self.roles[role][0]))):
            return [None] * len(self.table.rows)
        column, names, spellings = self.roles[role][0], dict[str, str](), dict[str, str]()
        texts = list(self.table.texts(column))
        for text in dict.fromkeys(texts):
            name = re.sub(r"^([0-9]+)[.,]0*$", r"\1", " ".join(unicodedata.normalize("NFC", text).split()))
            if not name or name.lower() in ("nan", "n/a", "#n/a", "null"):  # "none" may be a class
                raise self.table.error(texts.index(text), column, f"the {role} is missing")
            # The subjects 1 and 01 can only be one person, but those labels may be two classes.
            other = spellings.setdefault((plain_number(name) if role == "label" else name).casefold(), name)
            if other != name and role != "split":
                raise self.table.error(texts.index(text), column, f"{name!r} is also written {other!r}; use one")
            names[text] = name
        return [names[text] for text in texts]

    def side(self, row: int, name: str | None) -> str | None:
        if name is not None and not side_named(name):
            raise self.table.error(row, self.roles["split"][0], f"{name!r} is not train, val or test")
        return name and side_named(name)

    def files(self, row: int) -> Files:
        files: dict[str, list[Source]] = defaultdict(list)
        for role, column in self._file_columns:
            cell = self.table.rows[row][column]
            for text in filter(None, map(str.strip, re.split("[;|]", cell) if role == "inertial" else [cell])):
                source = self._located(text)
                files[self._modality(source) if role == "path" else role].append(source)
        if not files:
            raise InputError(f"{self.source}: line {self.table.lines[row]} names no file")
        return tuple((modality, tuple(sources)) for modality, sources in files.items())

    def span(self, row: int) -> Span | None:
        if "start" not in self.roles:
            return None
        columns = self.roles["start"][0], self.roles["end"][0]
        start, end = (self.table.number(row, column) for column in columns)
        if np.isnan(start) and np.isnan(end):
            return None
        if not 0 <= start < end < np.inf:
            raise self.table.error(
                row, columns[1], f"the span from {start:g} to {end:g} is incomplete, empty or negative"
            )
        name = re.sub(r"[\W_]", "", self.header[columns[0]].lower()).removeprefix("start")
        if name not in ("", "frame", "frames", "time", "times", "s", "sec", "seconds"):
            raise InputError(f"{self.source}: the column {self.header[columns[0]]} must be in frames or in seconds")
        unit = name and ("frames" if name.startswith("frame") else "seconds")
        return Span(f"{self.source}, line {self.table.lines[row]}", start, end, unit)

    def _locate(self, text: str) -> Source:
        """Relative to the manifest. Windows writes backslashes, and macOS decomposes accents."""
        spellings = [text, *(unicodedata.normalize(form, text.replace("\\", "/")) for form in ("NFC", "NFD"))]
        if self.source.member is None:
            paths = [Path(os.path.normpath(self.source.path.parent / os.path.expanduser(s))) for s in spellings]  # noqa: PTH111
            return Source(next(filter(os.path.exists, paths), paths[1]))
        folder = posixpath.dirname(self.source.member)
        found = [Source(self.source.path, posixpath.normpath(posixpath.join(folder, s))) for s in spellings]
        return next((source for source in found if source in self.archived), found[1])


def _catalogue(place: Place, source: Source) -> Catalogue:
    choose_split(place.path, place.split)
    manifest = _Manifest(source, place.reader, set(place.archived) if source.member else ())
    rows = range(len(manifest.table.rows))
    files, spans = [manifest.files(row) for row in rows], [manifest.span(row) for row in rows]
    labels, subjects, sides, recordings = (
        manifest.names(role, required=role == "label") for role in ("label", "subject", "split", "recording")
    )

    @functools.lru_cache(maxsize=2)
    def read_whole(files: Files, modalities: tuple[str, ...]) -> RawClip:
        return place.reader.clip(dict(files), modalities)

    def read(files: Files, span: Span | None, modalities: Collection[str]) -> RawClip:
        if span is None:
            return read_whole(files, tuple(modalities))
        # A span counts the frames of the row's first modality, even if that modality is not wanted.
        clock = "skeleton" if "skeleton" in dict(files) else files[0][0]
        clip = span.cut(read_whole(files, tuple(sorted({clock, *modalities}))))
        return RawClip(**{modality: getattr(clip, modality) for modality in modalities})

    def read_spans(
        files: Files, spans: dict[str, Span | None], modalities: Collection[str]
    ) -> tuple[RawClip, dict[str, tuple[int, int]]]:
        main = "skeleton" if "skeleton" in modalities else "inertial"
        if divided := [file for file in dict(files)[main] if recordings_with[file] > 1]:
            raise InputError(
                f"{source}: the rows that name {divided[0]} differ in their other files, "
                "and a timeline needs the same files in each row of a recording"
            )
        parts = {name: getattr(read(files, span, [main]), main) for name, span in spans.items()}
        bounds = {name: (part.offset, part.offset + part.frames) for name, part in parts.items()}
        return read(files, None, sorted(modalities)), bounds

    rows_of_files: dict[Files, list[int]] = defaultdict(list)
    for row in rows:
        rows_of_files[files[row]].append(row)
    # A timeline must see all of a file's spans together, or it would take the others for idle time.
    spans_of: dict[Files, dict[str, Span | None]] = {_without_video(shared): {} for shared in rows_of_files}
    wholes = {timed: functools.partial(read_spans, timed, named) for timed, named in spans_of.items()}
    recordings_with = Counter(file for timed in spans_of for _, sources in timed for file in set(sources))
    leaders = linked(_ties(files, spans, recordings))
    entries = []
    # The spans of one recording are kept together, so that it is parsed once.
    for shared, group in rows_of_files.items():
        path = os.path.relpath(str(shared[0][1][0]), source.folder)
        named = spans_of[timed := _without_video(shared)]
        whole = wholes[timed] if any(spans[row] for row in group) else None
        for row, span in zip(group, Span.of_one_recording([spans[row] for row in group]), strict=True):
            name = path if span is None else f"{path}[{span.start:.12g}:{span.end:.12g}]"
            named[name] = span
            clip = name, str(labels[row]), dict(shared).keys(), functools.partial(read, shared, span)
            recording = f"line {manifest.table.lines[leaders[row]]}"
            entries.append(Entry(*clip, subjects[row], recording, manifest.side(row, sides[row]), whole=whole))
    _check_recordings(source, entries)
    entries, rule = describe_sides(source, entries, "manifest")
    ignored = [manifest.header[column] for column in manifest.roles.get("", ()) if manifest.header[column]]
    paths = {file.path for shared in rows_of_files for _, sources in shared for file in sources}
    notes = [f"The manifest's columns {', '.join(ignored)} were ignored."] if ignored else []
    if not (place.file or source.member):
        notes.insert(0, _against_folders(place, source, entries, paths))
    return Catalogue("clips", entries, split_rule=rule, dependencies=sorted(paths), notes=notes)


def _without_video(files: Files) -> Files:
    return tuple((modality, sources) for modality, sources in files if modality != "rgb")


def _against_folders(place: Place, source: Source, entries: list[Entry], listed: set[Path]) -> str:
    """A note on a manifest that was found in a folder. It may be a table of predictions instead, which is refused."""
    unlisted = sum(listed.isdisjoint((clip.path, *clip.path.parents)) for clip in place.clips_in_folders)
    labels_are_folders = {entry.label for entry in entries} <= {clip.folder_name for clip in place.clips_in_folders}
    disagrees = unlisted or any(entry.label not in entry.name.split("/") for entry in entries)
    if source.stem.lower() != "manifest" and labels_are_folders and disagrees:
        raise InputError(
            f"{place.path}: has class folders, and {source.name}, which disagrees with them. "
            "Give that file's path to use it as the manifest, or move it away"
        )
    left_out = f"; it does not list {unlisted:,} other files" if unlisted else ""
    return f"The clips are those in {source.name}{left_out}."


def _ties(files: list[Files], spans: list[Span | None], recordings: list[str | None]) -> list[list[Hashable]]:
    """For each row, keys that it shares with the rows of the same recording.

    Those are the rows that use one of its files, or another sensor's file of the same name. A recording column
    overrides that, but not for spans that overlap.
    """
    ties: list[list[Hashable]] = [[plain_number(recording)] if recording else [] for recording in recordings]
    known_by, users = functools.cache(_identities), defaultdict(list)
    for row, (own, span) in enumerate(zip(files, spans, strict=True)):
        extent = (span.start, span.end) if span and recordings[row] else (0, math.inf)
        for _, sources in own:
            for source in sources:
                for identity in known_by(source):
                    users[identity].append((*extent, row))
    for file, extents in users.items():
        reach, stretch = -math.inf, 0
        for start, end, row in sorted(extents):
            stretch += start >= reach
            reach = max(reach, end)
            ties[row].append((file, stretch))
    return ties


def _identities(source: Source) -> list[str]:
    real_path = str(source) if source.member else os.path.realpath(source.path)
    if not SENSOR_WORD.search(source.stem) or sensor_rank(source.stem) == len(SENSORS):
        return [real_path]
    return [real_path, f"{source.folder}\0{without_modality(source.stem, or_rate=True)}"]


def _check_recordings(source: Source, entries: list[Entry]) -> None:
    """Different clips of one recording must be on one side. The same clip listed twice is reported as a copy."""
    first: Mapping[str | None, Entry] = {entry.recording: entry for entry in reversed(entries)}
    for entry in entries:
        other = first[entry.recording]
        if entry.split != other.split and entry.name != other.name:
            raise InputError(
                f"{source}: {other.name} is in {other.split} and {entry.name} in {entry.split}, but they are from one "
                "recording, which would leak. Spans that do not overlap can be set apart by a recording column"
            )


KIND = DatasetKind("a manifest CSV", _find, _catalogue)
IN_ARCHIVE = DatasetKind(
    KIND.name, lambda place: place.tree is not place.loose and _find_among(place, place.tree, depth=1), _catalogue
)
