"""When each frame of a video is shown, and whether any are lost.

A header's count of frames cannot tell. Matroska has none, so OpenCV multiplies the longest stream's duration by a
nominal rate; AVI counts dropped frames; and MP4 counts those that were trimmed away.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from fastfusion.data.core.sources import Source
from fastfusion.data.formats.video.containers import matroska_is_whole, movie_seconds
from fastfusion.errors import InputError
from fastfusion.files import blaming

MAX_PIXELS = 8192 * 8192
LEAST_SHARE = 0.9  # of the frames that a file announces: recorders often lose the last few


@dataclass(frozen=True)
class Timeline:
    """`times` holds each frame's, in seconds from the first. `rate` is the header's frames per second."""

    times: np.ndarray
    rate: float

    @property
    def is_steady(self) -> bool:
        """Whether the header's rate gives each frame's number."""
        return bool(np.abs(self.times * self.rate - np.arange(len(self.times))).max() < 0.5)

    @property
    def seconds(self) -> float:
        return float(self.times[-1]) + 1 / self.rate


def opencv() -> ModuleType:
    # Failures are reported by name from here, so the libraries' own messages would only add noise.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    try:
        import cv2
    except ImportError as error:
        raise InputError(f"reading video needs OpenCV ({error}): install fastfusion with its 'video' extra") from error
    return cv2


@contextlib.contextmanager
def capturing(source: Source, path: Path) -> Iterator[Any]:
    """A `cv2.VideoCapture` of `path`, which is where `source` lies on disk."""
    cv2 = opencv()
    # FFmpeg would take a relative "a:b.mp4" for a protocol.
    capture = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
    try:
        if not capture.isOpened():
            raise InputError(f"{source}: is not a video that can be decoded")
        if capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT) > MAX_PIXELS:
            raise InputError(f"{source}: its frames are larger than the limit of 8192 × 8192 pixels")
        yield capture
    finally:
        capture.release()


def now(capture: Any) -> float:
    """The time of the frame that was grabbed last."""
    return capture.get(opencv().CAP_PROP_POS_MSEC) / 1000


def timeline(source: Source) -> Timeline:
    """Raises InputError, naming the file, if it is cut short."""
    return _timeline(source, source.stamp())


@functools.lru_cache(maxsize=64)  # the spans of a long recording share one reading
def _timeline(source: Source, _stamp: str) -> Timeline:
    with source.as_file() as path, blaming(source), path.open("rb") as file:
        found, stated = _scan(source, path, decode=False)
        if 0 < (trimmed_to := movie_seconds(file)) < found.times[-1]:
            found, stated = _scan(source, path, decode=True)[0], round(trimmed_to * found.rate)
        least = LEAST_SHARE * stated - 1
        if len(found.times) < least:
            whole = matroska_is_whole(file, path.stat().st_size)
            if not (found.seconds * found.rate >= least if whole is None else whole):
                raise InputError(
                    f"{source}: only {len(found.times):,} frames of its {stated / found.rate:.1f} seconds "
                    "can be found, so the video is damaged"
                )
    return found


def _scan(source: Source, path: Path, *, decode: bool) -> tuple[Timeline, int]:
    """The timeline, and the header's count of frames. Only decoding skips trimmed frames, but it is far slower."""
    cv2, times = opencv(), []
    with capturing(source, path) as capture:
        stated, rate = int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), capture.get(cv2.CAP_PROP_FPS)
        if not decode:
            capture.set(cv2.CAP_PROP_FORMAT, -1)
        while capture.grab():
            times.append(now(capture))
    if not times:
        raise InputError(f"{source}: the video has no frame that can be decoded")
    return Timeline(np.sort(times), rate if rate > 0 else 25.0), stated
