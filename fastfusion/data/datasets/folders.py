"""A user's clips in class folders: `<class>/<clip>`, optionally under folders for splits, subjects or modalities."""

import functools
import itertools
import re
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fastfusion.data.core.catalogue import Catalogue, Entry, choose_split, natural_order
from fastfusion.data.core.sources import Source, is_clutter
from fastfusion.data.datasets.kind import DatasetKind, Place
from fastfusion.data.datasets.sides import describe_sides, side_named
from fastfusion.data.formats.names import MODALITY_WORDS, PERSON_WORDS, SENSOR_WORD, SENSORS, sensor_rank
from fastfusion.data.formats.registry import FileReader, modality_of
from fastfusion.data.formats.tables import table
from fastfusion.errors import InputError

_WORDS = "|".join(word.pattern for word in MODALITY_WORDS.values())
# A whole word, which may follow another in camelCase.
_MODALITY_WORD = re.compile(rf"(?:(?<![^\W\d_])|(?<=[a-z])(?=[A-Z]))(?i:{_WORDS})(?![^\W\d_])")
_RATE = re.compile(r"[0-9]+([.,][0-9]+)?[-_ ]?(hz|fps)(?![a-z])", re.IGNORECASE)
SUBJECT_FOLDER = re.compile(rf"(?:{PERSON_WORDS}|s|p)[-_ ]?0*([0-9]+)", re.IGNORECASE)
_PAPERWORK = re.compile(r"readme|licen[cs]e|notes?|meta|metadata|annotations?|labels|classes", re.IGNORECASE)

Parts = tuple[str, ...]


@dataclass(frozen=True)
class _Spot:
    """Where a file or a clip lies. `name` is its path below the class folder."""

    side: str | None
    subject_folder: str | None
    label: str
    name: str


Clips = dict[_Spot, dict[str, list[Source]]]


def is_paperwork(path: str, source: Source) -> bool:
    in_such_a_folder = path.count("/") > 2 and _PAPERWORK.fullmatch(path.split("/")[-2])
    return bool(
        source.suffix in (*table.SUFFIXES, ".json", ".md", "")
        and (_PAPERWORK.fullmatch(source.stem) or in_such_a_folder)
    )


def _find(place: Place) -> dict[Parts, Source]:
    """The paths of the files that may be clips, without folders that wrap all the rest."""
    paths = {
        tuple(unicodedata.normalize("NFC", path).split("/")): source
        for path, source in place.tree.items()
        if source.suffix in place.reader.suffixes and "/" in path and not is_paperwork(path, source)
    }
    while len({parts[0] for parts in paths}) == 1 and not side_named(next(iter(paths))[0]):
        deeper = {parts[1:]: source for parts, source in paths.items() if len(parts) > 2}
        if 2 * len(deeper) <= len(paths):
            break
        paths = deeper
    return paths


def _locate(parts: Parts, source: Source, reader: FileReader) -> tuple[_Spot, str | None]:
    """Where a file lies, and its modality if the path says."""
    folders, side, subject, kind = [folder.strip() for folder in parts[:-1]], None, None, ""
    while len(folders) > 1 and (
        side_named(folders[0]) or _MODALITY_WORD.fullmatch(folders[0]) or SUBJECT_FOLDER.fullmatch(folders[0])
    ):
        outer = folders.pop(0)
        side, kind = side_named(outer) or side, f"{kind}/{outer}"
        subject = outer if SUBJECT_FOLDER.fullmatch(outer) else subject
    if side_named(folders[0]) in ("train", "test") or SUBJECT_FOLDER.fullmatch(folders[0]):
        raise InputError(
            f"{source}: is in no class folder; expected {folders[0]}/<class>/<clip>. "
            f"If {folders[0]} is a class, list the clips in a manifest.csv"
        )
    name = "/".join([*folders[1:], parts[-1].rpartition(".")[0]])
    return _Spot(side, subject, folders[0], name), reader.modality_by_name(source, f"{kind}/{name}")


def _unnamed_modalities(sources: list[Source], reader: FileReader) -> dict[str, str]:
    """For each suffix, what most files hold whose names do not say. A damaged file is then blamed, not reclassified."""
    by_suffix = defaultdict(list)
    for source in sources:
        by_suffix[source.suffix].append(source)
    sniff = reader.modality_by_contents
    samples = {suffix: map(sniff, found[:: len(found) // 7 + 1]) for suffix, found in by_suffix.items()}
    return {suffix: statistics.mode([*filter(None, sample)] or ["skeleton"]) for suffix, sample in samples.items()}


def without_modality(name: str, *, or_rate: bool = False) -> str:
    """What the files of one clip have in common: their name without the word for their modality."""
    marked = _MODALITY_WORD.sub("\0", _RATE.sub("\0", name) if or_rate else name)
    return re.sub(r"[-_ ./]*\0[-_ ./\0]*", "_", marked).strip("_") or "clip"


def _paired(files: list[tuple[Source, _Spot, str]]) -> Clips:
    """Where the word for the modality is not all that differs, devices add each sensor's rate or settings after it."""

    def by(common: Callable[[str], str]) -> Clips:
        clips: Clips = defaultdict(lambda: defaultdict(list))
        for source, spot, modality in files:
            clips[_Spot(spot.side, spot.subject_folder, spot.label, common(spot.name))][modality].append(source)
        return clips

    plain = by(without_modality)
    if len({(modality, sensor_rank(source.stem)) for source, _, modality in files}) < 2:
        return plain
    ways = [lambda name: without_modality(name, or_rate=True)]
    if len(plain) == len(files):
        ways.append(lambda name: _MODALITY_WORD.split(name)[0].strip("-_ ./") or name)
    for clips in map(by, ways):
        parts = ([sensor_rank(source.stem) for source in own] for clip in clips.values() for own in clip.values())
        if len(clips) < len(plain) and all(len(set(ranks)) == len(ranks) for ranks in parts):
            return clips
    return plain


def _check_sensors(origin: object, clips: Clips) -> None:
    """Files of different sensors that found no partner would share channels, and fall on both sides of a split."""
    signals = [clip["inertial"] for clip in clips.values() if "inertial" in clip]
    lone = [(rank, own[0]) for own in signals if len(own) == 1 and (rank := sensor_rank(own[0].stem)) < len(SENSORS)]
    if len(examples := dict(reversed(lone))) > 1 and 2 * len(lone) > len(signals):
        raise InputError(
            f"{origin}: {' and '.join(source.name for source in examples.values())} are of different sensors, and no "
            "names show which files belong together. Give a recording's files one name apart from the sensor's, "
            "put them in a folder of their own, or list them in one row of a manifest.csv"
        )


def _without_other_sensors(clips: Clips) -> Clips:
    """Phone apps save a folder for each recording, where Gravity.csv and the like lie beside Accelerometer.csv."""
    signals = [source for files in clips.values() for source in files.get("inertial", ())]
    recordings = {source.folder for source in signals if SENSOR_WORD.fullmatch(source.stem)}
    others = {s for s in signals if s.folder in recordings and not re.search("[0-9]", s.stem)}
    others -= {source for source in signals if SENSOR_WORD.fullmatch(source.stem)}
    return {spot: files for spot, files in clips.items() if not others.issuperset(itertools.chain(*files.values()))}


def _check_classes(origin: object, clips: Clips) -> None:
    spellings: dict[str, str] = {}
    parents: dict[str, str] = {}
    for spot in clips:
        if (other := spellings.setdefault(spot.label.casefold(), spot.label)) != spot.label:
            raise InputError(f"{origin}: the class {spot.label!r} is also written {other!r}; use one")
        inner, below, _ = spot.name.partition("/")
        if below and not SUBJECT_FOLDER.fullmatch(inner) and parents.setdefault(inner, spot.label) != spot.label:
            raise InputError(
                f"{origin}: both {parents[inner]} and {spot.label} hold a folder {inner}, so either level could be "
                "the classes. Name the subjects' folders subject1, subject2..., or write a manifest"
            )


def _provenance(spot: _Spot, place: Place) -> tuple[str | None, str | None]:
    """The subject and the recording, as far as a benchmark's name or a folder tells."""
    if found := place.provenance(spot.name.rpartition("/")[2]):
        return found
    folder = spot.subject_folder or spot.name.rpartition("/")[0].partition("/")[0]
    match = SUBJECT_FOLDER.fullmatch(folder)
    return match[1] if match else None, None


def _catalogue(place: Place, paths: dict[Parts, Source]) -> Catalogue:
    origin, reader = place.path, place.reader
    choose_split(origin, place.split)
    located = [(source, *_locate(parts, source, reader)) for parts, source in paths.items()]
    unnamed = _unnamed_modalities([source for source, _, modality in located if modality is None], reader)
    if "inertial" not in {*unnamed.values(), *(modality for *_, modality in located)}:
        examples = {source.suffix: source for source, _, modality in located if modality is None}
        unnamed = {suffix: reader.as_asked(examples[suffix], modality) for suffix, modality in unnamed.items()}
    files = [(source, spot, modality or unnamed[source.suffix]) for source, spot, modality in located]
    clips = _without_other_sensors(_paired(files))
    _check_classes(origin, clips)
    _check_sensors(origin, clips)

    entries = []
    for spot, sources in clips.items():
        name = "/".join(filter(None, (spot.side, spot.subject_folder, spot.label, spot.name)))
        read = functools.partial(reader.clip, sources)
        entries.append(Entry(name, spot.label, tuple(sources), read, *_provenance(spot, place), spot.side))
    entries, rule = describe_sides(origin, sorted(entries, key=lambda entry: natural_order(entry.name)), "folders")
    used = {source for sources in clips.values() for source in itertools.chain(*sources.values())}
    ignored = [path for path, source in place.tree.items() if source not in used and not is_paperwork(path, source)]
    notes = [f"{len(ignored):,} files are not clips and were ignored, such as {path}." for path in ignored[:1]]
    if place.tree is place.loose and (empty := _empty_folders(place.path)):
        notes.append(f"These folders are empty: {', '.join(empty)}.")
    return Catalogue("clips", entries, split_rule=rule, notes=notes)


def _empty_folders(path: Path) -> list[str]:
    return [
        f.name for f in sorted(path.iterdir()) if f.is_dir() and not is_clutter(f.name) and not any(f.glob("[!.]*"))
    ]


def _lone_clip(place: Place, source: Source) -> Catalogue:
    choose_split(source, place.split)
    files = {place.reader.as_asked(source, modality_of(source.path)): [source]}
    return Catalogue("clips", [Entry(source.name, "unlabelled", files, functools.partial(place.reader.clip, files))])


KIND = DatasetKind("folders <class>/<clip>", _find, _catalogue)
LONE_CLIP = DatasetKind(
    "one clip's file", lambda place: place.file and place.packed_file(*place.reader.suffixes), _lone_clip
)
