"""Benchmarks that are known by the names of their files, however users have unpacked or sorted those."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from fastfusion.data.core.catalogue import Catalogue
from fastfusion.data.core.sources import Source
from fastfusion.data.datasets.kind import Place, Provenance
from fastfusion.data.datasets.sides import describe_sides, side_named
from fastfusion.errors import InputError

_NUMBERED = re.compile(r"(s|p|v|part|batch|setup|subject|view|camera)?[-_ ]?[0-9]+", re.IGNORECASE)


@dataclass(frozen=True)
class Benchmark:
    """Its `find` and `catalogue` make a `DatasetKind`.

    Attributes:
        files: matches the whole name of each of its files.
        folders: is found in the names of the folders that its authors ship.
        list_clips: is given the files that match.
    """

    files: re.Pattern[str]
    folders: str
    list_clips: Callable[[Place, list[Source]], Catalogue]
    provenance: Provenance

    def find(self, place: Place) -> list[Source]:
        """Its files, unless the user has sorted them into classes of their own."""
        own = [source for source in place.sources if self.files.fullmatch(source.name)]
        homes = {
            (folder, suffix)
            for folder, suffix in {(source.folder_name, source.suffix) for source in own}
            if not (side_named(folder) or re.search(self.folders, folder, re.IGNORECASE))
        }
        if _several({(folder, suffix) for folder, suffix in homes if not _NUMBERED.fullmatch(folder)}):
            return []
        if _several(homes) and place.split is None:
            raise InputError(
                f"{place.path}: the folders {', '.join(sorted(dict(homes))[:3])} could be classes, or parts of a "
                "benchmark. Set data.split to one of the benchmark's splits, or name the classes in words"
            )
        return own

    def catalogue(self, place: Place, own: list[Source]) -> Catalogue:
        catalogue, suffixes = self.list_clips(place, own), {source.suffix for source in own}
        others = [s for s in place.sources if not self.files.fullmatch(s.name)]
        if strays := [s for s in others if s.suffix in suffixes and self.provenance(s.name) and "_depth" not in s.name]:
            catalogue.notes.append(f"{len(strays):,} files have irregular names and were ignored, such as {strays[0]}.")
        sides = {folder: side_named(folder) for folder in {source.folder_name for source in own}}
        if place.split is not None or not all(sides.values()) or len(set(sides.values())) < 2:
            return catalogue
        side_of = {re.sub(r"_[a-z]+$", "", source.stem.lower()): sides[source.folder_name] for source in own}
        entries = [dataclasses.replace(entry, split=side_of[entry.name.lower()]) for entry in catalogue.entries]
        entries, rule = describe_sides(place.path, entries, "folders")
        return dataclasses.replace(catalogue, entries=entries, split_rule=rule, expected_counts=None)


def _several(homes: set[tuple[str, str]]) -> bool:
    """Whether files of one suffix lie in several of these folders."""
    return max(Counter(suffix for _, suffix in homes).values(), default=0) > 1
