"""Parsed datasets on disk: memory-mapped, written atomically, and rebuilt when a source file changes."""

import contextlib
import hashlib
import json
import os
import shutil
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from fastfusion import plugins
from fastfusion.data import _native
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.sources import Source, Video, code_hash, stamp
from fastfusion.data.core.store import ClipStore, map_rows
from fastfusion.data.datasets import detect
from fastfusion.data.formats import registry
from fastfusion.data.loading.dataset import Dataset
from fastfusion.data.splits import Suspicion
from fastfusion.errors import InputError

_ENTRIES_FOR_EACH_DATASET = 4
_STORES = ("skeleton", "inertial")
_DATA = Path(__file__).parents[1]
_PARTS = ("core", "formats", "datasets", "cleaning", "loading", "landmarks.py", "splits.py", "../layouts.py")
# Taken at import, so that it is of the code that runs even if the files are then upgraded.
_OWN_CODE = code_hash([_DATA / name for name in _PARTS]) + stamp(_native.__file__)

Stamps = dict[str, str]


def cache_folder() -> Path:
    """$FASTFUSION_CACHE, or fastfusion under the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fastfusion")
    return Path(os.environ.get("FASTFUSION_CACHE") or default).expanduser().absolute()


def stamps_of(paths: Iterable[str | Path]) -> Stamps:
    return {str(path): stamp(path) for path in paths}


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


class Cache:
    """The entries for the dataset at `origin`, which consists of `files`: one for each JSON-able `settings`."""

    def __init__(self, origin: Path, files: list[str]) -> None:
        self._root, self._origin, self._state = cache_folder() / "clips", origin, _hash(stamps_of(files))
        self._code = _code_hashes()

    def find(self, settings: object) -> Dataset | None:
        with contextlib.suppress(OSError), _lock(entry := self._entry(settings)):
            return _open(entry, self._state)
        return None

    def get(self, settings: object, build: Callable[[Path | None], tuple[Dataset, Stamps]]) -> Dataset:
        """Finds the entry, or builds it.

        `build` writes its stores into the folder that it is given, or else into memory. It also returns the stamps
        of any other files that it used, taken before it read them.
        """
        try:
            # Readers lock too, so that none sees half of an old entry and half of its replacement.
            lock = _lock(entry := self._entry(settings)).acquire()
        except OSError as error:
            dataset, _ = build(None)
            dataset.notes.append(f"The clips are held in memory, as {self._root} cannot be used: {error.strerror}.")
            return dataset
        with lock:
            if (found := _open(entry, self._state)) is not None:
                return found
            draft = entry.with_suffix(".partial")
            # Processes that have the old files mapped keep them until they end.
            for stale in (entry, draft):
                shutil.rmtree(stale, ignore_errors=True)
            self._make_room()
            try:
                draft.mkdir()
                (draft / "origin").write_bytes(self._state.encode() + b" " + bytes(self._origin))
                dataset, dependencies = build(draft)
                _save(draft, dataset, self._state, dependencies)
                draft.rename(entry)
                return dataset
            except OSError as error:
                raise InputError(
                    f"{self._root}: the cache cannot be written ({error.strerror}). "
                    "Point FASTFUSION_CACHE at another folder, or set data.cache to false"
                ) from error
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def _entry(self, settings: object) -> Path:
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        return self._root / _hash([self._code, str(self._origin), settings])

    def _make_room(self) -> None:
        """Deletes entries whose dataset is gone, and this dataset's stale and least recently used ones."""
        records = []
        for record in self._root.glob("*/origin"):
            with contextlib.suppress(OSError):
                records.append((record.stat().st_mtime_ns, record.parent, record.read_bytes().partition(b" ")))
        room = _ENTRIES_FOR_EACH_DATASET - 1
        for _, entry, (state, _, origin) in sorted(records, reverse=True):
            if origin == bytes(self._origin):
                keep = room > 0 and state == self._state.encode()
                room -= keep
            else:
                keep = os.path.exists(origin)  # noqa: PTH110
            if not keep:
                with contextlib.suppress(OSError), _lock(entry).acquire(timeout=0):  # unless it is being used
                    shutil.rmtree(entry)


def _code_hashes() -> list[str]:
    """Of all the code that decides what an entry holds: this package's, and that of each plug-in's package."""
    added = [entry for table in (registry, detect) for entry in plugins.installed(table.ENTRY_POINTS).values()]
    return [_OWN_CODE, *(f"{entry.value} {code_hash(plugins.code_of(entry))}" for entry in added)]


def _lock(entry: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(entry.with_suffix(".lock"))


def _save(folder: Path, dataset: Dataset, state: str, dependencies: Stamps) -> None:
    """The stores' values are in the folder already. Other arrays go into index.npz, and the rest into facts.json."""
    fields = dict(vars(dataset))
    stores = {name: store for name in _STORES if (store := fields.pop(name)) is not None}
    arrays: dict[str, Any] = {
        name: fields.pop(name) for name, value in vars(dataset).items() if isinstance(value, np.ndarray)
    }
    arrays |= {name: np.stack([store.frames, store.bodies]) for name, store in stores.items()}
    arrays |= dataset.splits
    fields |= {
        "format": dataset.format.to_dict(),
        "splits": list(dataset.splits),
        "videos": [v and [str(v.source.path), v.source.member, v.start, v.end] for v in dataset.videos or ()],
    }
    rows = {name: store.values.shape[1:] for name, store in stores.items()}
    facts = {"state": state, "dependencies": dependencies, "rows": rows, "fields": fields}
    np.savez(folder / "index.npz", **arrays)
    (folder / "facts.json").write_text(json.dumps(facts), encoding="utf-8")
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _open(folder: Path, state: str) -> Dataset | None:
    """None if the entry is absent, stale or damaged."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        dataset = _read(folder, state)
        os.utime(folder / "origin")
        return dataset
    return None


def _read(folder: Path, state: str) -> Dataset:
    facts = json.loads((folder / "facts.json").read_text(encoding="utf-8"))
    if facts["state"] != state or facts["dependencies"] != stamps_of(facts["dependencies"]):
        raise ValueError("a source file has changed")
    with np.load(folder / "index.npz") as index:
        fields = dict.fromkeys(_STORES) | facts["fields"] | dict(index)
    for name, row_shape in facts["rows"].items():
        fields[name] = ClipStore(map_rows(folder / name, row_shape), *fields[name])
    fields["format"], fields["classes"] = ClipFormat.from_dict(fields["format"]), tuple(fields["classes"])
    fields["splits"] = {name: fields.pop(name) for name in fields["splits"]}
    fields["videos"] = [v and Video(Source(Path(v[0]), v[1]), v[2], v[3]) for v in fields["videos"]] or None
    fields["suspicion"] = fields["suspicion"] and Suspicion(*fields["suspicion"])
    return Dataset(**fields)
