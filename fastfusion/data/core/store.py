"""Clips of different lengths in one array, with no padding."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np


@dataclass(frozen=True, eq=False)
class ClipStore:
    """Clip i is `bodies[i] × frames[i]` consecutive rows of `values` [rows, V, C], body after body.

    A clip that lacks this modality has no frames. A row of zeros is a body that is absent from a frame.
    """

    values: np.ndarray
    frames: np.ndarray
    bodies: np.ndarray

    def __post_init__(self) -> None:
        # The extension trusts these.
        if self.values.dtype != np.float32 or self.values.ndim != 3 or not self.values.flags.c_contiguous:
            raise ValueError("values must be a contiguous float32 array [rows, V, C]")
        if not all(
            c.dtype == np.int32 and c.shape == (len(self),) and (c >= 0).all() for c in (self.frames, self.bodies)
        ):
            raise ValueError("frames and bodies must be int32 counts, one of each for every clip")
        if self.offsets[-1] != len(self.values):
            raise ValueError(f"the clips have {self.offsets[-1]} rows, but values has {len(self.values)}")

    @classmethod
    def from_arrays(cls, clips: Iterable[np.ndarray | None]) -> "ClipStore":
        """Stores arrays [P,T,V,C] as they are. `read_clips` is the way to store raw ones."""
        writer = StoreWriter()
        for clip in clips:
            writer.append(clip)
        return writer.finish()

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> np.ndarray:
        """One clip, as a view [P,T,V,C]."""
        index = range(len(self))[index]
        rows = self.values[self.offsets[index] : self.offsets[index + 1]]
        return rows.reshape(self.bodies[index], self.frames[index], self.joints, self.channels)

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.frames.astype(np.int64) * self.bodies)])

    @property
    def joints(self) -> int:
        return self.values.shape[1]

    @property
    def channels(self) -> int:
        return self.values.shape[2]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def channel_statistics(self, indices: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and standard deviation over these clips. A constant channel gets a deviation of 1."""
        clips = [self[index].reshape(-1, self.channels) for index in indices]
        count, zero = max(sum(map(len, clips)), 1), np.zeros(self.channels)
        mean = sum((clip.sum(0, dtype=np.float64) for clip in clips), zero) / count
        deviation = np.sqrt(sum((np.square(clip - mean).sum(0) for clip in clips), zero) / count)
        return mean.astype(np.float32), np.where(deviation > 1e-6 * abs(mean), deviation, 1).astype(np.float32)


class StoreWriter:
    """Builds a store a clip at a time, in memory or straight into a file."""

    def __init__(self, path: Path | None = None, row_shape: tuple[int, ...] | None = None) -> None:
        self._path, self._row_shape = path, row_shape
        self._file: IO[bytes] = path.open("wb") if path else io.BytesIO()
        self._frames: list[int] = []
        self._bodies: list[int] = []

    def append(self, clip: np.ndarray | None) -> None:
        if clip is not None:
            self._row_shape = self._row_shape or clip.shape[2:]
            if clip.ndim != 4 or clip.shape[2:] != self._row_shape:
                raise ValueError(f"clips must be [P,T,V,C] with one V and C; clip {len(self._frames)} is {clip.shape}")
            self._file.write(np.ascontiguousarray(clip, np.float32).data)
        bodies, frames = (0, 0) if clip is None or not clip.size else clip.shape[:2]
        self._bodies.append(bodies)
        self._frames.append(frames)

    def finish(self) -> ClipStore:
        row_shape = self._row_shape or (1, 1)
        if isinstance(self._file, io.BytesIO):
            values = np.frombuffer(self._file.getbuffer(), np.float32).reshape(-1, *row_shape)
        else:
            assert self._path
            self._file.close()
            values = map_rows(self._path, row_shape)
        return ClipStore(values, np.array(self._frames, np.int32), np.array(self._bodies, np.int32))


def map_rows(path: Path, row_shape: Sequence[int]) -> np.ndarray:
    flat = np.asarray(np.memmap(path, np.float32, "r")) if path.stat().st_size else np.empty(0, np.float32)
    return flat.reshape(-1, *row_shape)
