"""Where bytes come from: files on disk and the members of zip and tar archives, behind one type."""

import contextlib
import functools
import hashlib
import io
import os
import stat
import tarfile
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fastfusion.data.core.limits import MAX_FILE_BYTES, MAX_TAR_BYTES, check_size
from fastfusion.errors import InputError
from fastfusion.files import blaming

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_HEAD_BYTES = 4096


@dataclass(frozen=True, slots=True)
class Source:
    """A file, or the member of the archive at `path`."""

    path: Path
    member: str | None = None

    def __str__(self) -> str:
        return str(self.path) if self.member is None else f"{self.path}/{self.member}"

    @property
    def name(self) -> str:
        return self.path.name if self.member is None else self.member.rpartition("/")[2]

    @property
    def folder(self) -> str:
        return str(self).rpartition("/")[0]

    @property
    def folder_name(self) -> str:
        return self.folder.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0] or self.name

    @property
    def suffix(self) -> str:
        """In lower case."""
        stem, dot, ending = self.name.rpartition(".")
        return (dot + ending).lower() if stem else ""

    def stamp(self) -> str:
        """Text that changes when the file does."""
        return f"{self}:{stamp(self.path)}"

    def open(self) -> IO[bytes]:
        return self._opened()[0]

    def size(self) -> int:
        file, size = self._opened()
        file.close()
        return size

    def read_bytes(self, most: int = MAX_FILE_BYTES) -> bytes:
        file, size = self._opened()
        with blaming(self), file:
            check_size(self, size)
            return file.read(min(size, most))

    def _opened(self) -> tuple[IO[bytes], int]:
        with blaming(self, KeyError, ValueError):
            if self.member is None:
                if not stat.S_ISREG((status := self.path.stat()).st_mode):
                    raise InputError(f"{self}: expected a file")
                return self.path.open("rb"), status.st_size
            if isinstance(archive := _archive(self.path), dict):
                return io.BytesIO(archive[self.member]), len(archive[self.member])
            return archive.open(self.member), archive.getinfo(self.member).file_size

    def head(self) -> bytes:
        """The first bytes, to tell a format by. A file that cannot be read has none, and is blamed later."""
        with contextlib.suppress(InputError):
            return self.read_bytes(_HEAD_BYTES)
        return b""

    def beside(self, name: str) -> "Source":
        if self.member is None:
            return Source(self.path.with_name(name))
        return Source(self.path, self.member.removesuffix(self.name) + name)

    def contents(self) -> list["Source"] | None:
        """The files in a folder and its subfolders, or in an archive. None if this is neither."""
        if self.member is not None:
            return _folders(self.path, stamp(self.path)).get(self.member)
        if os.path.isdir(self.path):  # noqa: PTH112 - a name that is too long is blamed when it is opened
            return [*map(Source, _files_near(self.path))]
        return members([self.path]) if is_archive(self.name) else None

    @contextlib.contextmanager
    def as_file(self) -> Iterator[Path]:
        """A path on disk, for libraries that take nothing else."""
        if self.member is None:
            yield self.path
            return
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, f"member{self.suffix}")
            copy.write_bytes(self.read_bytes())
            yield copy


@dataclass(frozen=True, slots=True)
class Video:
    """A video file, and the span of it that is the clip, as shares of its length."""

    source: Source
    start: float = 0.0
    end: float = 1.0


def stamp(path: str | Path) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116 - making a Path for each of NTU's files takes as long again
    except (OSError, ValueError):
        return "absent"
    if stat.S_ISDIR(status.st_mode):  # a clip with a file for each frame
        return hashlib.sha256(ascii([(file, stamp(file)) for file in _files_near(Path(path))]).encode()).hexdigest()
    # The change time catches a file that was replaced with its size and modification time kept.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def code_hash(paths: Iterable[Path]) -> str:
    """Of these files and the Python files in these folders. A cache keyed by it never holds what older code made."""
    files = [file for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def files_under(path: Path, skip: Path | None = None) -> list[str]:
    """The files in a folder and below it, sorted, without what operating systems leave there. Follows links."""
    if not path.is_dir():
        return [str(path)]
    files: list[str] = []

    def visit(folder: str, ancestors: frozenset[str]) -> None:
        real = os.path.realpath(folder)
        if real in ancestors or (skip and real == os.path.realpath(skip)):
            return
        with blaming(folder), os.scandir(folder) as listing:
            entries = [entry for entry in listing if not is_clutter(entry.name)]
        if ancestors and any(entry.name in ("recipe.toml", "series.json") for entry in entries):
            return  # a run folder, written beside the classes
        for entry in entries:
            if entry.is_dir():
                visit(entry.path, ancestors | {real})
            else:
                files.append(entry.path)

    visit(str(path), frozenset())
    return sorted(files)


def _files_near(folder: Path) -> list[Path]:
    """No deeper than one subfolder, so that a mistyped path does not start a search of the whole disk."""
    paths = [path for pattern in ("[!.]*", "[!.]*/[!.]*") for path in folder.glob(pattern)]
    return sorted(filter(os.path.isfile, paths))


def members(paths: Iterable[Path]) -> list[Source]:
    """The files in archives, sorted, without clutter."""
    sources = []
    for path in paths:
        archive = _archive(path)
        for name in sorted(set(archive if isinstance(archive, dict) else archive.namelist())):
            if not name.endswith("/") and not any(map(is_clutter, name.split("/"))):
                sources.append(Source(path, name))
    return sources


@functools.lru_cache(maxsize=64)
def _folders(path: Path, _stamp: str) -> dict[str, list[Source]]:
    """The files in and below each folder of an archive."""
    folders = defaultdict(list)
    for source in members([path]):
        folder = source.member or ""
        while folder := folder.rpartition("/")[0]:
            folders[folder].append(source)
    return dict(folders)


def _archive(path: Path) -> zipfile.ZipFile | dict[str, bytes]:
    # A forked process must not share its parent's file position.
    return _open_archive(path, stamp(path), os.getpid())


@functools.lru_cache(maxsize=64)
def _open_archive(path: Path, _stamp: str, _process: int) -> zipfile.ZipFile | dict[str, bytes]:
    with blaming(path, ValueError, what="the archive cannot be read; try unpacking it"):
        if path.suffix.lower() in (".zip", ".npz"):
            return zipfile.ZipFile(path, metadata_encoding="utf-8")  # macOS does not mark its names as UTF-8
        contents, total = {}, 0
        with tarfile.open(path) as archive:
            for member in archive:
                total += member.size
                check_size(path, total, MAX_TAR_BYTES)
                if member.isfile() and (file := archive.extractfile(member)):
                    contents[member.name.removeprefix("./")] = file.read()
        return contents


def close_archives() -> None:
    _open_archive.cache_clear()
    _folders.cache_clear()
