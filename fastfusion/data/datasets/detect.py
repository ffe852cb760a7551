"""Telling what kind of dataset a path holds, and listing its clips with the reader for that kind."""

import contextlib
import dataclasses
import functools
import re
from collections import Counter
from pathlib import Path
from types import ModuleType

from fastfusion.data.core.catalogue import Catalogue, Entry, choose_split, matching
from fastfusion.data.core.sources import Source, is_archive, is_clutter, members
from fastfusion.data.datasets import ctr_gcn as npz
from fastfusion.data.datasets import folders, manifest, ntu, nw_ucla, pyskl, utd_mhad
from fastfusion.data.datasets.sides import describe_sides, side_named
from fastfusion.data.formats.registry import SUFFIXES, FileReader, modality_by_contents, modality_by_name
from fastfusion.data.formats.tables import table
from fastfusion.errors import InputError

_BENCHMARKS = {"UTD-MHAD": utd_mhad, "NW-UCLA": nw_ucla, "NTU RGB+D": ntu}
_PACKED_SUFFIXES = (".npz", ".pkl", ".pickle")
_NOT_A_CLASS = re.compile(
    r"ntu|skeleton|inertial|rgb|sqe|sample|video|^(s|p|v|part|batch|setup|subject|view|camera)?[-_ ]?[0-9]+$",
    re.IGNORECASE,
)


def list_clips(
    path: Path, files: list[str], split: str | None, reader: FileReader, open_files: contextlib.ExitStack
) -> Catalogue:
    """`files` are those under `path`, or `path` alone."""
    if not path.is_dir() and not is_archive(path.name):
        return _from_file(Source(path), split, reader, open_files)
    start = len(str(path).rstrip("/")) + 1
    loose = {file[start:]: Source(Path(file)) for file in files if not is_archive(file)}
    archives = [Path(file) for file in files if is_archive(file)]
    if listing := _find_manifest(path, loose):
        return _from_manifest_in_folder(path, listing, loose, split, reader)

    # An archive beside a user's own class folders is a backup, not more clips.
    own = len({source.folder for source in _in_folders(loose)}) > 1
    own = own and not any(matching(loose.values(), module.PATTERN) for module in _BENCHMARKS.values())
    packed = [source for name, source in loose.items() if "/" not in name and source.suffix in _PACKED_SUFFIXES]
    archived = [] if own else members(archives)
    sources = [*loose.values(), *archived]
    found = [name for name, module in _BENCHMARKS.items() if _holds(sources, module.PATTERN)]
    found += [source.name for source in packed if not (own or found)]
    if len(found) > 1:
        raise InputError(f"{path}: holds several datasets ({', '.join(found)}); give the path of one")
    if found and found[0] in _BENCHMARKS:
        return _from_benchmark(path, _BENCHMARKS[found[0]], sources, split)
    if found:
        return _from_file(packed[0], split, reader, open_files)

    choose_split(path, split, ())
    if own or not archives:
        catalogue = folders.catalogue(path, loose, reader)
        used = {name.partition("/")[0] for name in loose}
        empty = [item.name for item in sorted(path.iterdir()) if item.name not in used and item.is_dir()]
        empty = [name for name in empty if not is_clutter(name) and not any((path / name).glob("[!.]*"))]
        catalogue.notes += [f"These folders are empty: {', '.join(empty)}."] * bool(empty)
        return catalogue
    if len(archives) > 1:
        raise InputError(f"{path}: holds several archives and no known dataset; unpack them, or give the path of one")
    inside = {str(source.member): source for source in archived}
    if listing := _find_manifest(path, inside, depth=1):
        return manifest.catalogue(listing, reader, set(archived))
    return folders.catalogue(path, inside, reader)


def _in_folders(files: dict[str, Source]) -> list[Source]:
    return [source for name, source in files.items() if "/" in name and source.suffix in SUFFIXES]


def _folder_name(source: Source) -> str:
    return source.folder.rpartition("/")[2]


def _holds(sources: list[Source], pattern: re.Pattern[str]) -> bool:
    """Whether there are files of a benchmark, other than ones that a user has sorted into classes of their own."""
    places = {(_folder_name(source), source.suffix) for source in sources if pattern.fullmatch(source.name)}
    classes = Counter(suffix for name, suffix in places if not (_NOT_A_CLASS.search(name) or side_named(name)))
    return bool(places) and max(classes.values(), default=0) < 2


def _from_benchmark(path: Path, benchmark: ModuleType, sources: list[Source], split: str | None) -> Catalogue:
    catalogue: Catalogue = benchmark.catalogue(path, sources, split)
    own = [source for source in sources if benchmark.PATTERN.fullmatch(source.name)]
    suffixes = {source.suffix for source in own}
    others = [
        source for source in sources if source.suffix in suffixes and not benchmark.PATTERN.fullmatch(source.name)
    ]
    if strays := [source for source in others if benchmark.provenance(source.name) and "_depth" not in source.name]:
        catalogue.notes.append(f"{len(strays):,} files have irregular names and were ignored, such as {strays[0]}.")
    sides = {source.folder: side_named(_folder_name(source)) for source in own}
    if split is not None or not all(sides.values()) or len(set(sides.values())) < 2:
        return catalogue
    side_of = {re.sub(r"_[a-z]+$", "", source.stem.lower()): sides[source.folder] for source in own}
    entries = [dataclasses.replace(entry, split=side_of[entry.name.lower()]) for entry in catalogue.entries]
    entries, rule = describe_sides(path, entries, "folders")
    return dataclasses.replace(catalogue, entries=entries, split_rule=rule, expected_counts=None)


def _find_manifest(path: Path, files: dict[str, Source], depth: int = 0) -> Source | None:
    tables = [source for name, source in files.items() if name.count("/") <= depth and source.suffix in table.SUFFIXES]
    found = [source for source in tables if source.stem.lower() == "manifest"]
    found = found or list(filter(manifest.is_manifest, tables))
    if len(found) > 1:
        raise InputError(f"{path}: holds several manifests ({', '.join(s.name for s in found)}); give the path of one")
    return found[0] if found else None


def _from_manifest_in_folder(
    path: Path, listing: Source, files: dict[str, Source], split: str | None, reader: FileReader
) -> Catalogue:
    choose_split(path, split, ())
    catalogue, clips = manifest.catalogue(listing, reader), _in_folders(files)
    unlisted = len({source.path for source in clips} - set(catalogue.dependencies))
    labels_are_folders = {entry.label for entry in catalogue.entries} <= set(map(_folder_name, clips))
    disagrees = unlisted or any(entry.label not in entry.name.split("/") for entry in catalogue.entries)
    if listing.stem.lower() != "manifest" and labels_are_folders and disagrees:
        raise InputError(
            f"{path}: has class folders, and {listing.name}, which disagrees with them. "
            "Give that file's path to use it as the manifest, or move it away"
        )
    left_out = f"; it does not list {unlisted:,} other files" if unlisted else ""
    catalogue.notes.insert(0, f"The clips are those in {listing.name}{left_out}.")
    return catalogue


def _from_file(source: Source, split: str | None, reader: FileReader, open_files: contextlib.ExitStack) -> Catalogue:
    if source.suffix == ".npz":
        return npz.catalogue(source.path, split, open_files)
    if source.suffix in _PACKED_SUFFIXES:
        return pyskl.catalogue(source.path, split)
    if source.suffix not in SUFFIXES:
        raise InputError(f"{source}: expected a folder, an archive, a manifest CSV, an .npz or a .pkl file")
    choose_split(source, split, ())
    if source.suffix in table.SUFFIXES and (manifest.is_manifest(source) or not table.read_table(source).is_numeric):
        return manifest.catalogue(source, reader)
    modality = modality_of(source.path)
    read = functools.partial(reader.clip, {modality: [source]})
    return Catalogue("clips", [Entry(source.name, "unlabelled", (modality,), read)])


def modality_of(path: str | Path) -> str:
    """Whether one file holds "skeleton", "inertial" or "rgb" data, by its contents or else by its name."""
    source = Source(Path(path))
    by_suffix = modality_by_name(source, "")
    return by_suffix or modality_by_contents(source) or modality_by_name(source, source.stem) or "skeleton"
