"""Small video files for tests."""

import numpy as np

from fastfusion.data.formats.video import opencv


def write_video(path, frames, codec="MJPG"):
    """`frames` is uint8 RGB [T,H,W,3]. The default codec is the one that UTD-MHAD ships in."""
    cv2 = opencv()
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 15, frames.shape[2:0:-1])
    for frame in frames:
        writer.write(np.ascontiguousarray(frame[..., ::-1]))
    writer.release()
    return path


def counting_frames(count, height=48, width=64):
    """Red is five times the frame's number, green grows from left to right and blue from top to bottom."""
    frames = np.empty((count, height, width, 3), np.uint8)
    frames[..., 0] = 5 * np.arange(count)[:, None, None]
    frames[..., 1] = np.linspace(0, 255, width)
    frames[..., 2] = np.linspace(0, 255, height)[:, None]
    return frames


def frame_numbers(frames):
    """Of `counting_frames`, with the channels last."""
    return np.rint(np.median(np.asarray(frames)[..., 0], axis=(-2, -1)) / 5).astype(int)
