"""What a kind of dataset provides, and the place that it is asked to look at. detect.py holds the table of kinds."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fastfusion.data.core.catalogue import Catalogue
from fastfusion.data.core.options import LoadOptions
from fastfusion.data.core.sources import Source, is_archive, members
from fastfusion.data.formats.registry import FileReader
from fastfusion.errors import InputError

Provenance = Callable[[str], tuple[str, str] | None]


@dataclass(frozen=True)
class DatasetKind:
    """
    Attributes:
        name: for messages.
        find: looks at a place, without reading much. It returns something false if this kind is not there.
        catalogue: lists the clips, given the place and what `find` returned.
        provenance: the subject and the recording of a clip whose file name is of this kind, wherever it lies.
        side_files: files outside the given path whose arrival changes the dataset.
    """

    name: str
    find: Callable[["Place"], Any]
    catalogue: Callable[["Place", Any], Catalogue]
    provenance: Provenance = lambda _name: None
    side_files: Callable[[Path], Sequence[Path]] = lambda _path: ()


@dataclass(frozen=True)
class Place:
    """The path given to `load`.

    Attributes:
        files: those under `path`, or `path` alone.
        split: the name of the split that the user asked for, if any.
        kinds: every kind that is known.
        open_files: closed when every clip has been read.
        options: all that the user has said.
        clip_files: replaces `tree`, where per-frame files have been joined into clips.
    """

    path: Path
    files: list[str]
    split: str | None
    reader: FileReader
    kinds: list[DatasetKind]
    open_files: contextlib.ExitStack
    options: LoadOptions
    clip_files: dict[str, Source] | None = None

    @cached_property
    def file(self) -> Source | None:
        """`path`, unless it is a folder or an archive."""
        return None if self.path.is_dir() or is_archive(self.path.name) else Source(self.path)

    @cached_property
    def loose(self) -> dict[str, Source]:
        """A folder's files other than archives, by their paths within it."""
        start = len(str(self.path).rstrip("/")) + 1
        return {file[start:]: Source(Path(file)) for file in self.files if not (self.file or is_archive(file))}

    @cached_property
    def archived(self) -> list[Source]:
        return members(Path(file) for file in self.files if is_archive(file))

    @cached_property
    def clips_in_folders(self) -> list[Source]:
        return [source for name, source in self.loose.items() if "/" in name and source.suffix in self.reader.suffixes]

    @cached_property
    def is_unpacked(self) -> bool:
        """Whether clips lie in several folders. An archive or a packed file beside them is then a backup."""
        return len({source.folder for source in self.clips_in_folders}) > 1

    @cached_property
    def sources(self) -> list[Source]:
        """The loose and the archived files, without backups. A benchmark is often unpacked only in part."""
        loose = list(self.loose.values())
        backup = self.is_unpacked and not any(self.provenance(source.name) for source in self.clips_in_folders)
        return loose if backup else loose + self.archived

    @cached_property
    def tree(self) -> dict[str, Source]:
        """A user's own files: the loose ones, or those in the only archive."""
        if self.clip_files is not None:
            return self.clip_files
        if self.is_unpacked or not self.archived:
            return self.loose
        if sum(map(is_archive, self.files)) > 1:
            raise InputError(f"{self.path}: holds several archives and no known dataset; unpack them, or give one")
        return {str(source.member): source for source in self.archived}

    def provenance(self, name: str) -> tuple[str, str] | None:
        return next(filter(None, (kind.provenance(name) for kind in self.kinds)), None)

    def packed_file(self, *suffixes: str) -> Source | None:
        """For a dataset that is one file: `path`, or the only such file in that folder."""
        at_top = [source for name, source in self.loose.items() if "/" not in name and not self.is_unpacked]
        return self.only("datasets", [s for s in ([self.file] if self.file else at_top) if s.suffix in suffixes])

    def only(self, what: str, found: Sequence[Any]) -> Any:
        """The one thing that was found, or None."""
        if len(found) > 1:
            names = ", ".join(thing.name for thing in found)
            raise InputError(f"{self.path}: holds several {what} ({names}); give the path of one")
        return found[0] if found else None
