"""Decodes a video into a few evenly spaced square frames. Needs the `video` extra."""

import math
import os
from types import ModuleType
from typing import Any

import numpy as np

from fastfusion.data.core.sources import Source, Video
from fastfusion.data.formats.format import FileFormat
from fastfusion.errors import InputError

MAX_PIXELS = 8192 * 8192
# Containers overstate their length a little: trimmed phone videos, variable frame rates.
LEAST_SHARE_OF_STATED_FRAMES = 0.9


def opencv() -> ModuleType:
    # Failures are reported by name from here, so the libraries' own messages would only add noise.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    try:
        import cv2
    except ImportError as error:
        raise InputError(f"reading video needs OpenCV ({error}): install fastfusion with its 'video' extra") from error
    return cv2


def read_video(video: Video, count: int, side: int) -> np.ndarray:
    """uint8 RGB [count,side,side,3]: the frame in the middle of each of `count` equal parts of the clip, cut to its
    central square and resized. Raises InputError, naming the file, if any of it cannot be decoded."""
    with video.source.as_file() as path:
        name = os.path.abspath(path)  # noqa: PTH100  FFmpeg would take a relative "a:b.mp4" for a protocol
        frames, length = _decode(name, video, None, count, side)
        if frames is None:  # the header's length was a little off, or missing
            frames, length = _decode(name, video, length, count, side)
    if frames is None:
        raise InputError(f"{video.source}: the video cannot be decoded past frame {length}")
    return frames


def _decode(name: str, video: Video, length: int | None, count: int, side: int) -> tuple[np.ndarray | None, int]:
    """The frames if the video has `length` of them (by default, its header's count); else None and the true count."""
    cv2 = opencv()
    capture = cv2.VideoCapture(name, cv2.CAP_FFMPEG)
    try:
        if not capture.isOpened():
            raise InputError(f"{video.source}: is not a video that can be decoded")
        if capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT) > MAX_PIXELS:
            raise InputError(f"{video.source}: its frames are larger than the limit of 8192 × 8192 pixels")
        length = max(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0) if length is None else length
        first = min(math.floor(video.start * length), max(length - 1, 0))
        end = max(math.ceil(video.end * length), first + 1)
        wanted = first + ((np.arange(count) + 0.5) / count * (end - first)).astype(np.int64)
        if first:
            capture.set(cv2.CAP_PROP_POS_FRAMES, first)
        frames = np.empty((count, side, side, 3), np.uint8)
        position, to_the_end = first, end >= length
        while (to_the_end or position < end) and capture.grab():
            if (slots := wanted == position).any():
                frames[slots] = _square(capture, video, side)
            position += 1
    finally:
        capture.release()
    if position == 0:
        raise InputError(f"{video.source}: the video has no frame that can be decoded")
    if position < end and position < LEAST_SHARE_OF_STATED_FRAMES * length - 1:
        raise InputError(f"{video.source}: the video ends after {position} of its {length} frames, so it is damaged")
    return frames if position == (length if to_the_end else end) else None, position


def _square(capture: Any, video: Video, side: int) -> np.ndarray:
    cv2 = opencv()
    decoded, frame = capture.retrieve()
    if not decoded:
        raise InputError(f"{video.source}: a frame of the video cannot be decoded")
    height, width = frame.shape[:2]
    short = min(height, width)
    top, left = (height - short) // 2, (width - short) // 2
    interpolation = cv2.INTER_AREA if short > side else cv2.INTER_LINEAR
    square = cv2.resize(frame[top : top + short, left : left + short], (side, side), interpolation=interpolation)
    return cv2.cvtColor(square, cv2.COLOR_BGR2RGB)


def locate(source: Source) -> Video:
    """Frames are decoded later, when a sampler knows which it needs."""
    if not source.size():
        raise InputError(f"{source}: the file is empty")
    return Video(source)


FORMAT = FileFormat((".avi", ".mp4", ".mov", ".mkv", ".webm", ".m4v"), read_rgb=locate)
