"""The `.ts` files of aeon, sktime and the UEA archive: a line for each clip, with its channels and then its class."""

import functools
import re
from collections.abc import Collection

import numpy as np

from fastfusion.data.core.catalogue import Catalogue, Entry, choose_split
from fastfusion.data.core.recording import RawClip
from fastfusion.data.core.sources import Source
from fastfusion.data.datasets.kind import DatasetKind, Place
from fastfusion.data.datasets.sides import describe_sides, side_named
from fastfusion.data.formats.format import Hints
from fastfusion.data.formats.signals import Signal, combine
from fastfusion.errors import InputError
from fastfusion.files import blaming

_TAG = re.compile(rb"^(\xef\xbb\xbf)?\s*[#%@]")  # videos have this suffix too


def _find(place: Place) -> list[Source]:
    sources = [place.file] if place.file else place.tree.values()
    return [source for source in sources if source.suffix == ".ts" and _TAG.match(source.head())]


def _read(origin: str, channels: str, hints: Hints, _modalities: Collection[str]) -> RawClip:
    with blaming(origin, ValueError):
        series = [np.array(channel.split(","), np.float64) for channel in channels.replace("?", "nan").split(":")]
    if len(set(map(len, series))) > 1:
        raise InputError(f"{origin}: its channels differ in length")
    values = np.stack(series, 1)
    # Clips of unequal length are padded with missing values.
    length = np.flatnonzero(~np.isnan(values).all(1)).max(initial=0) + 1
    return RawClip(inertial=combine([Signal.of_array(origin, values[:length], hints.sensor_columns)]))


def _entries(source: Source, side: str | None, hints: Hints) -> list[Entry]:
    with blaming(source, ValueError):
        lines = enumerate(map(str.strip, source.read_bytes().decode("utf-8-sig").splitlines()), 1)
    tags = {}
    for _, line in lines:
        if line.lower() == "@data":
            break
        if line.startswith("@"):
            tag, *values = line.lower().split()
            tags[tag] = values
    if tags.get("@timestamps") == ["true"]:
        raise InputError(f"{source}: has @timeStamps; save each clip as a table with a time column instead")
    labelled, *classes = tags.get("@classlabel") or ["false"]
    if labelled != "true":
        raise InputError(f"{source}: has no @classLabel true, so it is not a set of labelled clips")
    entries: list[Entry] = []
    for number, line in lines:
        if line and not line.startswith("#"):
            origin, (channels, _, label) = f"{source}, line {number}", map(str.strip, line.rpartition(":"))
            if label.lower() not in classes:
                raise InputError(f"{origin}: ends in {label[:20]!r}, which is not among the classes of @classLabel")
            read = functools.partial(_read, origin, channels, hints)
            entries.append(Entry(f"{source.stem}[{len(entries)}]", label, ("inertial",), read, split=side))
    if not entries:
        raise InputError(f"{source}: has no clips after a line with @data")
    return entries


def _catalogue(place: Place, sources: list[Source]) -> Catalogue:
    choose_split(place.path, place.split)
    sides = [side_named(re.split("[-_ ]", source.stem)[-1]) for source in sources]
    if len(set(sides)) < len(sides):
        names = ", ".join(source.name for source in sources[:4])
        raise InputError(f"{place.path}: holds several problems ({names}); put one's files in a folder of their own")
    if len(sources) == 1:
        return Catalogue("clips", _entries(sources[0], None, place.reader))
    entries = [
        entry for source, side in zip(sources, sides, strict=True) for entry in _entries(source, side, place.reader)
    ]
    entries, rule = describe_sides(place.path, entries, "files' names")
    return Catalogue("clips", entries, split_rule=rule)


KIND = DatasetKind("UEA .ts files", _find, _catalogue)
