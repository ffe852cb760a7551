"""Clips that are saved as a numbered file for each frame."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fastfusion.data.core.sources import Source
from fastfusion.errors import InputError

_NUMBER = re.compile(r"([0-9]{1,15})")


@dataclass(frozen=True, slots=True)
class FrameFiles(Source):
    """Stands for the files of one clip, by frame number. Its name is theirs, with a star for the number."""

    files: Mapping[int, Source] = field(default_factory=dict, compare=False)


def number_names(origin: object, names: Iterable[str]) -> dict[str, dict[int, str]]:
    """Groups the names that differ only in one number, which is the last that varies at all.

    Each group is under its pattern, such as take2_*_cam1.json, and in the order of the numbers.
    """
    pieces = {name: _NUMBER.split(name) for name in names}
    places = range(-2, -max(map(len, pieces.values()), default=0), -2)
    place = next((p for p in places if len({own[p] for own in pieces.values() if len(own) > -p}) > 1), -2)
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for name, own in pieces.items():
        if len(own) > -place:
            pattern, number = "".join([*own[:place], "*", *own[place + 1 :]]), int(own[place])
            if (other := groups[pattern].setdefault(number, name)) != name:
                raise InputError(f"{origin}: {other} and {name} are both frame {number}")
    return {pattern: dict(sorted(group.items())) for pattern, group in groups.items()}


def sequences(sources: Iterable[Source]) -> list[FrameFiles]:
    """The numbered ones among files that share a folder and a suffix."""
    by_stem = {source.stem: source for source in sources}
    first, found = next(iter(by_stem.values())), []
    for pattern, stems in number_names(first.folder, by_stem).items():
        stand_in = first.beside(pattern + first.suffix)
        found.append(FrameFiles(stand_in.path, stand_in.member, {n: by_stem[stem] for n, stem in stems.items()}))
    return found
