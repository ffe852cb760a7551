"""A folder of results that are slow to make, held to a size."""

import hashlib
import os
import threading
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fastfusion.data.loading.cache import cache_folder

DEFAULT_GIGABYTES = 32.0
_CHECKSUM_BYTES = 4


class BoundedCache:
    """Keeps at most `limit` bytes in `folder`. Threads and processes may share it.

    Room is made by removing the entries that were used longest ago, but never one that this object has used: an epoch
    larger than the cache would then evict every entry just before its next use. What does not fit is made again each
    time. A damaged entry is made again too, and a folder that cannot be written caches nothing.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self.unstored: set[str] = set()
        """The keys that did not fit, or could not be written."""
        self._lock = threading.RLock()
        self._used: set[str] = set()
        found = []
        for path in folder.glob("*") if limit else ():
            with suppress(OSError):
                status = path.stat()
                found.append((status.st_mtime_ns, path.name, status.st_size))
        self._unused = {name: size for _, name, size in sorted(found)}  # the oldest first
        self._total = sum(self._unused.values())

    def get(self, key: str, make: Callable[[], bytes]) -> bytes:
        """The entry under `key`, from `make` if there is none."""
        if not self.limit:
            return make()
        path = self.folder / hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
        with suppress(OSError):
            entry = path.read_bytes()
            if (content := entry[_CHECKSUM_BYTES:]) and _checksum(content) == entry[:_CHECKSUM_BYTES]:
                self._claim(path, len(entry))
                return content
        content = make()
        if not self._store(path, _checksum(content) + content):
            self.unstored.add(key)
        return content

    def _claim(self, path: Path, size: int) -> None:
        with self._lock:
            if path.name not in self._used:
                self._used.add(path.name)
                self._total += size - self._unused.pop(path.name, 0)
                with suppress(OSError):
                    os.utime(path)

    def _store(self, path: Path, entry: bytes) -> bool:
        partial = path.with_suffix(f".{uuid.uuid4().hex}")
        with self._lock:
            try:
                while self._unused and self._total + len(entry) > self.limit:
                    oldest = next(iter(self._unused))
                    (self.folder / oldest).unlink(missing_ok=True)
                    self._total -= self._unused.pop(oldest)
                if self._total + len(entry) > self.limit:
                    return False
                self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # frames show people
                partial.write_bytes(entry)
                partial.replace(path)
            except OSError:
                with suppress(OSError):
                    partial.unlink()
                return False
            self._claim(path, len(entry))
        return True


def frame_cache(gigabytes: float = DEFAULT_GIGABYTES) -> BoundedCache:
    """The user's cache of video frames and frozen features."""
    return BoundedCache(cache_folder() / "frames", int(gigabytes * 1e9))


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)
