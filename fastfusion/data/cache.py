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

from fastfusion.data.clip_format import ClipFormat
from fastfusion.data.dataset import Dataset
from fastfusion.data.sources import Source, Video, stamp
from fastfusion.data.store import ClipStore, map_rows
from fastfusion.errors import InputError

VERSION = 1  # raise it when a reader, the cleaning or the files below change
_PLAIN_FIELDS = ("names", "kind", "split_given", "split_rule", "anomalies", "notes")
_ARRAY_FIELDS = ("labels", "subjects", "recordings", "hashes")
_STORES = ("skeleton", "inertial")

Stamps = dict[str, str]


def cache_folder() -> Path:
    """$FASTFUSION_CACHE, or fastfusion under the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fastfusion")
    return Path(os.environ.get("FASTFUSION_CACHE") or default).expanduser().absolute()


def stamps_of(paths: Iterable[str | Path]) -> Stamps:
    return {str(path): stamp(path) for path in paths}


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def cached(
    origin: Path, settings: object, files: list[str], build: Callable[[Path | None], tuple[Dataset, Stamps]]
) -> Dataset:
    """The dataset at `origin`, as read from `files` with these JSON-able settings.

    `build` writes its stores into the folder that it is given, or else into memory. It also returns the stamps of
    any other files that it used, taken before it read them.
    """
    root = cache_folder() / "clips"
    folder, state = root / _hash([VERSION, str(origin), settings]), _hash(stamps_of(files))
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        # Readers lock too, so that none sees half of an old entry and half of its replacement.
        lock = _lock(folder).acquire()
    except OSError as error:
        dataset, _ = build(None)
        dataset.notes.append(f"The clips are held in memory, as the cache {root} cannot be used: {error.strerror}.")
        return dataset
    with lock:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            return _open(folder, state)
        _remove_orphans(root)
        draft = folder.with_suffix(".partial")
        # Processes that have the old files mapped keep them until they end.
        for stale in (folder, draft):
            shutil.rmtree(stale, ignore_errors=True)
        try:
            draft.mkdir()
            (draft / "origin").write_bytes(bytes(origin))
            dataset, dependencies = build(draft)
            _save(draft, dataset, state, dependencies)
            draft.rename(folder)
            return dataset
        except OSError as error:
            raise InputError(
                f"{root}: the cache cannot be written ({error.strerror}). "
                "Point FASTFUSION_CACHE at another folder, or set data.cache to false"
            ) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _lock(entry: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(entry.with_suffix(".lock"))


def _remove_orphans(root: Path) -> None:
    """Deletes the entries of datasets that no longer exist, unless another process is using them."""
    for record in root.glob("*/origin"):
        with contextlib.suppress(OSError):
            if not Path(os.fsdecode(record.read_bytes())).exists():
                with _lock(record.parent).acquire(timeout=0):
                    shutil.rmtree(record.parent)


def _save(folder: Path, dataset: Dataset, state: str, dependencies: Stamps) -> None:
    stores = {name: store for name in _STORES if (store := getattr(dataset, name)) is not None}
    videos = [v and [str(v.source.path), v.source.member, v.start, v.end] for v in dataset.videos or ()]
    facts = {name: getattr(dataset, name) for name in _PLAIN_FIELDS} | {
        "state": state,
        "dependencies": dependencies,
        "format": dataset.format.to_dict(),
        "classes": dataset.classes,
        "splits": list(dataset.splits),
        "videos": videos,
        "stores": {name: store.values.shape[1:] for name, store in stores.items()},
    }
    arrays: dict[str, Any] = {name: array for name in _ARRAY_FIELDS if (array := getattr(dataset, name)) is not None}
    arrays |= {f"split_{name}": indices for name, indices in dataset.splits.items()}
    arrays |= {f"{name}_counts": np.stack([store.frames, store.bodies]) for name, store in stores.items()}
    np.savez(folder / "index.npz", **arrays)
    (folder / "facts.json").write_text(json.dumps(facts), encoding="utf-8")
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _open(folder: Path, state: str) -> Dataset:
    facts = json.loads((folder / "facts.json").read_text(encoding="utf-8"))
    if facts["state"] != state or facts["dependencies"] != stamps_of(facts["dependencies"]):
        raise ValueError("a source file has changed")
    with np.load(folder / "index.npz") as index:
        arrays = dict(index)
    stores = {
        name: ClipStore(map_rows(folder / name, row_shape), *arrays[f"{name}_counts"])
        for name, row_shape in facts["stores"].items()
    }
    fields: dict[str, Any] = {name: facts[name] for name in _PLAIN_FIELDS}
    fields |= {name: arrays.get(name) for name in _ARRAY_FIELDS} | {name: stores.get(name) for name in _STORES}
    return Dataset(
        **fields,
        format=ClipFormat.from_dict(facts["format"]),
        classes=tuple(facts["classes"]),
        splits={name: arrays[f"split_{name}"] for name in facts["splits"]},
        videos=[v and Video(Source(Path(v[0]), v[1]), v[2], v[3]) for v in facts["videos"]] or None,
    )
