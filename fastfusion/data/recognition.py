"""Telling what kind of dataset a path holds, and listing its clips with the reader for that kind."""

import contextlib
import functools
import re
from collections import defaultdict
from pathlib import Path

from fastfusion.data.catalogue import Catalogue, Entry, choose_split, matching
from fastfusion.data.readers import folders, manifest, npz, ntu, nw_ucla, pyskl, table, utd_mhad
from fastfusion.data.readers.clip_files import SUFFIXES, FileReader, modality_by_contents, modality_by_name
from fastfusion.data.sources import Source, is_archive, members
from fastfusion.errors import InputError

_BENCHMARKS = {"UTD-MHAD": utd_mhad, "NW-UCLA": nw_ucla, "NTU RGB+D": ntu}
_PACKED_SUFFIXES = (".npz", ".pkl", ".pickle")
_DOWNLOAD_FOLDER = re.compile(r"ntu|skeleton|inertial|rgb|sqe|^s?[0-9]+$", re.IGNORECASE)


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
        return _from_file(listing, split, reader, open_files)
    # An archive beside a user's own class folders is a backup, not more clips.
    own = len({source.folder for name, source in loose.items() if "/" in name and source.suffix in SUFFIXES}) > 1
    own = own and not any(matching(loose.values(), module.PATTERN) for module in _BENCHMARKS.values())
    packed = [source for name, source in loose.items() if "/" not in name and source.suffix in _PACKED_SUFFIXES]
    archived = [] if own else members(archives)
    sources = [*loose.values(), *archived]
    found = [name for name, module in _BENCHMARKS.items() if _holds(sources, module.PATTERN)]
    found += [source.name for source in packed if not (own or found)]
    if len(found) > 1:
        raise InputError(f"{path}: holds several datasets ({', '.join(found)}); give the path of one")
    if found and found[0] in _BENCHMARKS:
        return _BENCHMARKS[found[0]].catalogue(path, sources, split)
    if found:
        return _from_file(packed[0], split, reader, open_files)

    choose_split(path, split, ())
    if own or not archives:
        return folders.catalogue(path, loose, reader)
    if len(archives) > 1:
        raise InputError(f"{path}: holds several archives and no known dataset; unpack them, or give the path of one")
    inside = {str(source.member): source for source in archived}
    if listing := _find_manifest(path, inside, depth=1):
        return manifest.catalogue(listing, reader, set(archived))
    return folders.catalogue(path, inside, reader)


def _holds(sources: list[Source], pattern: re.Pattern[str]) -> bool:
    """Whether there are files of a benchmark, other than ones that a user has sorted into classes of their own."""
    folders_of_action = defaultdict(set)
    for source in sources:
        if match := pattern.fullmatch(source.name):
            folders_of_action[match["action"]].add(source.folder.rpartition("/")[2])
    names = set().union(*folders_of_action.values())
    sorted_by_class = len(names) > 1 and all(len(places) == 1 for places in folders_of_action.values())
    return bool(names) and (not sorted_by_class or all(map(_DOWNLOAD_FOLDER.search, names)))


def _find_manifest(path: Path, files: dict[str, Source], depth: int = 0) -> Source | None:
    tables = [source for name, source in files.items() if name.count("/") <= depth and source.suffix in table.SUFFIXES]
    found = [source for source in tables if source.stem.lower() == "manifest"] or list(
        filter(manifest.is_manifest, tables)
    )
    if len(found) > 1:
        raise InputError(f"{path}: holds several manifests ({', '.join(s.name for s in found)}); give the path of one")
    return found[0] if found else None


def _from_file(source: Source, split: str | None, reader: FileReader, open_files: contextlib.ExitStack) -> Catalogue:
    if source.suffix == ".npz":
        return npz.catalogue(source.path, open_files)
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
    return (
        modality_by_name(source, "")
        or modality_by_contents(source)
        or modality_by_name(source, source.stem)
        or "skeleton"
    )
