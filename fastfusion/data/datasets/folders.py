"""A user's clips in class folders: `<class>/<clip>`, optionally under folders for splits, subjects or modalities."""

import functools
import itertools
import re
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fastfusion.data.core.catalogue import Catalogue, Entry, natural_order
from fastfusion.data.core.sources import Source
from fastfusion.data.datasets import ntu, nw_ucla, utd_mhad
from fastfusion.data.datasets.sides import describe_sides, side_named
from fastfusion.data.formats.registry import (
    MODALITY_WORDS,
    SUFFIXES,
    FileReader,
    modality_by_contents,
    modality_by_name,
)
from fastfusion.data.formats.tables import table
from fastfusion.data.formats.tables.sensor_table import SENSOR_WORD
from fastfusion.errors import InputError

_WORDS = "|".join(word.pattern for word in MODALITY_WORDS.values())
# A whole word, which may follow another in camelCase.
_MODALITY_WORD = re.compile(rf"(?:(?<![^\W\d_])|(?<=[a-z])(?=[A-Z]))(?i:{_WORDS})(?![^\W\d_])")
_SUBJECT_IN_NAME = re.compile(r"(?<![a-z])(?:subject|subj|participant)[-_ ]?0*([0-9]+)", re.IGNORECASE)
_SUBJECT_FOLDER = re.compile(r"(?:subject|subj|participant|person|user|s|p)[-_ ]?0*([0-9]+)", re.IGNORECASE)
_PAPERWORK = re.compile(r"readme|licen[cs]e|notes?|meta|metadata|annotations?|labels|classes", re.IGNORECASE)

Parts = tuple[str, ...]


@dataclass(frozen=True)
class _Place:
    """Where a clip lies. `name` is its path below the class folder."""

    side: str | None
    subject_folder: str | None
    label: str
    name: str


Clips = dict[_Place, dict[str, list[Source]]]


def _is_paperwork(path: str, source: Source) -> bool:
    in_such_a_folder = path.count("/") > 2 and _PAPERWORK.fullmatch(path.split("/")[-2])
    return bool(
        source.suffix in (*table.SUFFIXES, ".json", ".md", "")
        and (_PAPERWORK.fullmatch(source.stem) or in_such_a_folder)
    )


def _parts(files: Mapping[str, Source]) -> dict[Parts, Source]:
    """The paths of the files that may be clips, without folders that wrap all the rest."""
    paths = {
        tuple(unicodedata.normalize("NFC", path).split("/")): source
        for path, source in files.items()
        if source.suffix in SUFFIXES and "/" in path
    }
    while len({parts[0] for parts in paths}) == 1 and not side_named(next(iter(paths))[0]):
        deeper = {parts[1:]: source for parts, source in paths.items() if len(parts) > 2}
        if 2 * len(deeper) <= len(paths):
            break
        paths = deeper
    return paths


def _train_is_a_class(paths: Collection[Parts]) -> bool:
    """As among the ways to travel: it holds clips itself, beside several folders that are no part of a split."""
    others = {parts[0] for parts in paths if parts[0].lower() != "train"}
    return len(others) > 1 and not any(map(side_named, others)) and all(len(parts) == 2 for parts in paths)


def _locate(parts: Parts, source: Source, train_is_a_class: bool) -> tuple[_Place, str | None]:
    """A file's clip, and its modality if the path says."""
    folders, side, subject, kind = [folder.strip() for folder in parts[:-1]], None, None, ""
    while len(folders) > 1 and (
        side_named(folders[0]) or _MODALITY_WORD.fullmatch(folders[0]) or _SUBJECT_FOLDER.fullmatch(folders[0])
    ):
        outer = folders.pop(0)
        side, kind = side_named(outer) or side, f"{kind}/{outer}"
        subject = outer if _SUBJECT_FOLDER.fullmatch(outer) else subject
    is_side = side_named(folders[0]) in ("train", "test") and not train_is_a_class
    if is_side or _SUBJECT_FOLDER.fullmatch(folders[0]):
        raise InputError(f"{source}: is in no class folder; expected {folders[0]}/<class>/<clip>, or a manifest")
    name = "/".join([*folders[1:], parts[-1].rpartition(".")[0]])
    # The files of one clip differ only in the word that names their modality.
    clip = re.sub(r"[-_ ./]*\0[-_ ./]*", "_", _MODALITY_WORD.sub("\0", name)).strip("_") or "clip"
    return _Place(side, subject, folders[0], clip), modality_by_name(source, f"{kind}/{name}")


def _unnamed_modalities(sources: list[Source]) -> dict[str, str]:
    """For each suffix, what most files hold whose names do not say. A damaged file is then blamed, not reclassified."""
    by_suffix = defaultdict(list)
    for source in sources:
        by_suffix[source.suffix].append(source)
    samples = {suffix: map(modality_by_contents, found[:: len(found) // 7 + 1]) for suffix, found in by_suffix.items()}
    return {suffix: statistics.mode([*filter(None, sample)] or ["skeleton"]) for suffix, sample in samples.items()}


def _without_other_sensors(clips: Clips) -> Clips:
    """Phone apps save a folder for each recording, where Gravity.csv and the like lie beside Accelerometer.csv."""
    signals = [source for files in clips.values() for source in files.get("inertial", ())]
    recordings = {source.folder for source in signals if SENSOR_WORD.fullmatch(source.stem)}
    others = {s for s in signals if s.folder in recordings and not re.search("[0-9]", s.stem)}
    others -= {source for source in signals if SENSOR_WORD.fullmatch(source.stem)}
    return {place: files for place, files in clips.items() if not others.issuperset(itertools.chain(*files.values()))}


def _check_classes(origin: object, clips: Clips) -> None:
    spellings: dict[str, str] = {}
    parents: dict[str, str] = {}
    for place in clips:
        if (other := spellings.setdefault(place.label.casefold(), place.label)) != place.label:
            raise InputError(f"{origin}: the class {place.label!r} is also written {other!r}; use one")
        inner, below, _ = place.name.partition("/")
        if below and not _SUBJECT_FOLDER.fullmatch(inner) and parents.setdefault(inner, place.label) != place.label:
            raise InputError(
                f"{origin}: both {parents[inner]} and {place.label} hold a folder {inner}, so either level could be "
                "the classes. Name the subjects' folders subject1, subject2..., or write a manifest"
            )


def _provenance(place: _Place) -> tuple[str | None, str | None]:
    """The subject and the recording, as far as the path tells."""
    file_name = place.name.rpartition("/")[2]
    for benchmark in (ntu, nw_ucla, utd_mhad):
        if found := benchmark.provenance(file_name):
            return found
    folder = place.subject_folder or place.name.rpartition("/")[0].partition("/")[0]
    match = _SUBJECT_FOLDER.fullmatch(folder) or _SUBJECT_IN_NAME.search(place.name)
    return match[1] if match else None, None


def catalogue(origin: object, files: Mapping[str, Source], reader: FileReader) -> Catalogue:
    """`files` maps paths relative to the dataset's folder to their sources."""
    files = {path: source for path, source in files.items() if not _is_paperwork(path, source)}
    paths = _parts(files)
    train_is_a_class = _train_is_a_class(paths)
    located = [(source, *_locate(parts, source, train_is_a_class)) for parts, source in paths.items()]
    if not located:
        raise InputError(
            f"{origin}: no dataset is recognised here. Expected folders <class>/<clip>, a manifest CSV, UTD-MHAD, "
            "NW-UCLA, NTU RGB+D, a CTR-GCN .npz or a pyskl .pkl"
        )
    unnamed = _unnamed_modalities([source for source, _, modality in located if modality is None])
    clips: Clips = defaultdict(lambda: defaultdict(list))
    for source, place, modality in located:
        clips[place][modality or unnamed[source.suffix]].append(source)
    clips = _without_other_sensors(clips)
    _check_classes(origin, clips)

    entries = []
    for place, sources in clips.items():
        name = "/".join(filter(None, (place.side, place.subject_folder, place.label, place.name)))
        read = functools.partial(reader.clip, sources)
        entries.append(Entry(name, place.label, tuple(sources), read, *_provenance(place), place.side))
    entries, rule = describe_sides(origin, sorted(entries, key=lambda entry: natural_order(entry.name)), "folders")
    used = {source for sources in clips.values() for source in itertools.chain(*sources.values())}
    ignored = [path for path, source in files.items() if source not in used]
    notes = [f"{len(ignored):,} files are not clips and were ignored, such as {path}." for path in ignored[:1]]
    return Catalogue("clips", entries, split_rule=rule, notes=notes)
