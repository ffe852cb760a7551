"""Hashes of a clip's contents, which find copies. Runs record them, so their definition must not change."""

import hashlib

import numpy as np

from fastfusion.data.core.recording import RawClip, Recording
from fastfusion.data.core.sources import Video, blaming

_VIDEO_BYTES = 64 << 10


def digests_of(clip: RawClip) -> tuple[int, int, int]:
    """For the skeleton, the inertial data and the video; 0 where the clip lacks one."""
    return (
        _hash(_without_padding(clip.skeleton).data) if clip.skeleton else 0,
        _hash(np.ascontiguousarray(clip.inertial.values).data) if clip.inertial else 0,
        _hash(_video_key(clip.rgb)) if clip.rgb else 0,
    )


def _hash(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def _without_padding(recording: Recording) -> np.ndarray:
    filled: np.ndarray = np.any(np.abs(recording.values).reshape(*recording.values.shape[:2], -1) > 0, -1)
    frames = np.flatnonzero(filled.any(0)).max(initial=-1) + 1
    return np.ascontiguousarray(recording.values[filled.any(1), :frames])


def _video_key(video: Video) -> bytes:
    with blaming(video.source), video.source.open() as file:
        return f"{video.source.size()} {video.start:.6f} {video.end:.6f}".encode() + file.read(_VIDEO_BYTES)
