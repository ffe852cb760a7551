"""Decodes a video into a few evenly spaced square frames."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from fastfusion.data.core.sources import Video
from fastfusion.data.formats.video.timeline import LEAST_SHARE, Timeline, capturing, now, opencv, timeline
from fastfusion.errors import InputError


def read_video(video: Video, count: int, side: int) -> np.ndarray:
    """uint8 RGB [count,side,side,3]: the middle frame of each of `count` equal parts of the clip's frames, cut to its
    central square and resized. Raises InputError, naming the file, if any of it cannot be decoded."""
    stored = len(timeline(video.source).times)
    with video.source.as_file() as path:
        frames, length = _decode(path, video, stored, count, side)
        if frames is None and length >= max(LEAST_SHARE * stored - 1, 1):  # a few stored frames give no picture
            frames, length = _decode(path, video, length, count, side)
    if frames is None:
        raise InputError(f"{video.source}: decoding ends after {length} of its {stored} frames, so it is damaged")
    return frames


def _decode(path: Path, video: Video, length: int, count: int, side: int) -> tuple[np.ndarray | None, int]:
    """The frames if the video has `length` of them; else None and the true count."""
    first = min(math.floor(video.start * length), length - 1)
    end = max(math.ceil(video.end * length), first + 1)
    wanted = first + ((np.arange(count) + 0.5) / count * (end - first)).astype(np.int64)
    frames, to_the_end = np.empty((count, side, side, 3), np.uint8), end >= length
    with capturing(video.source, path) as capture:
        position = _seek(capture, timeline(video.source), first) if first else 0
        while (to_the_end or position < end) and capture.grab():
            if (slots := wanted == position).any():
                frames[slots] = _square(capture, video, side)
            position += 1
    return frames if position == (length if to_the_end else end) else None, position


def _seek(capture: Any, found: Timeline, frame: int) -> int:
    """Goes to this frame or an earlier one, and returns the number of the next that will be grabbed."""
    cv2 = opencv()
    if found.is_steady:
        capture.set(cv2.CAP_PROP_POS_FRAMES, frame)
        return frame
    # OpenCV counts its way from a key frame at the header's rate, so it overshoots where frames are sparse.
    margin = 1.0
    while (target := found.times[frame] - margin) > 0:
        capture.set(cv2.CAP_PROP_POS_MSEC, 1000 * target)
        if capture.grab() and (reached := int(np.abs(found.times - now(capture)).argmin())) < frame:
            return reached + 1
        margin *= 4
    if margin > 1:
        capture.set(cv2.CAP_PROP_POS_FRAMES, 0)
    return 0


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
