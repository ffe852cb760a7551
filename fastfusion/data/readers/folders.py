"""A user's clips in class folders: `<class>/<clip>`, optionally under `train/` and `test/`."""

import functools
import itertools
import re
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Mapping

from fastfusion.data.catalogue import Catalogue, Entry, natural_order
from fastfusion.data.readers.clip_files import (
    MODALITY_WORDS,
    SUFFIXES,
    FileReader,
    modality_by_contents,
    modality_by_name,
)
from fastfusion.data.readers.sensor_table import SENSOR_WORD
from fastfusion.data.readers.sides import SIDE_NAMES, describe_sides
from fastfusion.data.sources import Source
from fastfusion.errors import InputError

_WORDS = "|".join(word.pattern for word in MODALITY_WORDS.values())
# A whole word, which may follow another in camelCase.
_MODALITY_WORD = re.compile(rf"(?:(?<![^\W\d_])|(?<=[a-z])(?=[A-Z]))(?i:{_WORDS})(?![^\W\d_])")
_SUBJECT = re.compile(r"(?<![a-z])(?:subject|subj|participant)[-_ ]?0*([0-9]+)", re.IGNORECASE)
_PAPERWORK = re.compile(r"readme|licen[cs]e|notes?|metadata|annotations?", re.IGNORECASE)

Parts = tuple[str, ...]
Clips = dict[tuple[str | None, str, str], dict[str, list[Source]]]  # by side, class and name; then by modality


def _parts(files: Mapping[str, Source]) -> dict[Parts, Source]:
    """The clips' paths, without suffixes other than their own and without folders that wrap all the rest."""
    paths = {
        tuple(unicodedata.normalize("NFC", path).split("/")): source
        for path, source in files.items()
        if source.suffix in SUFFIXES and "/" in path and not _PAPERWORK.fullmatch(source.stem)
    }
    while len({parts[0] for parts in paths}) == 1 and next(iter(paths))[0].lower() not in SIDE_NAMES:
        deeper = {parts[1:]: source for parts, source in paths.items() if len(parts) > 2}
        if 2 * len(deeper) <= len(paths):
            break
        paths = deeper
    return paths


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
    others = {s for s in signals if s.folder in recordings and s.stem.isalpha() and not SENSOR_WORD.fullmatch(s.stem)}
    return {key: files for key, files in clips.items() if not others.issuperset(itertools.chain(*files.values()))}


def catalogue(origin: object, files: Mapping[str, Source], reader: FileReader) -> Catalogue:
    """`files` maps paths relative to the dataset's folder to their sources."""
    paths = _parts(files)
    if not paths:
        raise InputError(
            f"{origin}: no dataset is recognised here. Expected folders <class>/<clip>, a manifest CSV, UTD-MHAD, "
            "NW-UCLA, NTU RGB+D, a CTR-GCN .npz or a pyskl .pkl"
        )
    located = []
    for parts, source in paths.items():
        folders, side, kind = list(parts[:-1]), None, ""
        while len(folders) > 1 and (folders[0].lower() in SIDE_NAMES or _MODALITY_WORD.fullmatch(folders[0])):
            outer = folders.pop(0)
            side, kind = SIDE_NAMES.get(outer.lower(), side), f"{kind}/{outer}"
        if folders[0].lower() in ("train", "test"):
            raise InputError(f"{source}: is in no class folder; expected {folders[0]}/<class>/<clip>")
        name = "/".join([*folders[1:], parts[-1].rpartition(".")[0]])
        located.append((side, folders[0], name, source, modality_by_name(source, f"{kind}/{name}")))
    unnamed = _unnamed_modalities([source for *_, source, modality in located if modality is None])

    clips: Clips = defaultdict(lambda: defaultdict(list))
    for side, label, name, source, modality in located:
        # The files of one clip differ only in the word that names their modality.
        clip = re.sub(r"[-_ ./]*\0[-_ ./]*", "_", _MODALITY_WORD.sub("\0", name)).strip("_") or "clip"
        clips[side, label, clip][modality or unnamed[source.suffix]].append(source)
    clips = _without_other_sensors(clips)
    entries = [
        Entry(
            "/".join(filter(None, (side, label, clip))),
            label,
            tuple(sources),
            functools.partial(reader.clip, sources),
            subject=match[1] if (match := _SUBJECT.search(clip)) else None,
            split=side,
        )
        for (side, label, clip), sources in clips.items()
    ]
    entries, rule = describe_sides(origin, sorted(entries, key=lambda entry: natural_order(entry.name)), "folders")
    used = {source for files in clips.values() for sources in files.values() for source in sources}
    ignored = [path for path, source in files.items() if source not in used and not _PAPERWORK.fullmatch(source.stem)]
    notes = (
        [f"{len(ignored):,} files are not clips in class folders and were ignored, such as {ignored[0]}."]
        if ignored
        else []
    )
    return Catalogue("clips", entries, split_rule=rule, notes=notes)
