"""Batches of video frames: picked and unpacked on the host's cores, cropped and flipped on the device."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastfusion.data.core.sources import Video, code_hash
from fastfusion.data.formats.video import opencv, read_video
from fastfusion.data.loading.progress import tracked
from fastfusion.data.sampling.frame_cache import BoundedCache
from fastfusion.data.sampling.settings import VideoSampling
from fastfusion.errors import InputError

JPEG_QUALITY = 95
MAX_THREADS = 16
_CODE = code_hash([Path(__file__), Path(read_video.__code__.co_filename).parent])


class VideoSampler:
    """Decodes each video once, and keeps the frames that sampling can reach in `cache`, as JPEG."""

    def __init__(
        self, videos: Sequence[Video | None], sampling: VideoSampling, steps: int, cache: BoundedCache
    ) -> None:
        self.videos, self.sampling, self.cache = videos, sampling, cache
        self._kept = steps * sampling.choices
        self._cv2 = opencv()
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS))

    def find_damaged(self) -> dict[int, str]:
        """Decodes every video that is not cached yet. Returns the cause of each failure, by clip."""

        def failure(video: Video) -> str | None:
            try:
                self._pack(video)
            except InputError as error:
                return str(error)
            return None

        videos = {clip: video for clip, video in enumerate(self.videos) if video}
        causes = tracked(self._threads.map(failure, videos.values()), len(videos), "Decoding videos")
        return {clip: cause for clip, cause in zip(videos, causes, strict=True) if cause}

    def frames(self, clips: Sequence[int | None], times: np.ndarray, *, pinned: bool = False) -> Tensor:
        """uint8 RGB [B,steps,side,side,3] at the relative `times` [B,steps]. A clip of None is zero padding."""
        side = self.sampling.side
        frames = torch.empty((*times.shape, side, side, 3), dtype=torch.uint8, pin_memory=pinned)
        numbers = np.minimum((times * self._kept).astype(np.int64), self._kept - 1)

        def fill(clip: int | None, chosen: np.ndarray, out: np.ndarray) -> None:
            if clip is None or (video := self.videos[clip]) is None:
                out.fill(0)
                return
            pack = self._pack(video)
            bounds = np.frombuffer(pack, "<i8", self._kept + 1)
            for step, number in enumerate(chosen):
                jpeg = np.frombuffer(pack, np.uint8, bounds[number + 1] - bounds[number], bounds[number])
                out[step] = self._cv2.imdecode(jpeg, self._cv2.IMREAD_COLOR_RGB)

        list(self._threads.map(fill, clips, numbers, frames.numpy()))
        return frames

    def crops(self, batch: int, uniform: np.ndarray | None = None) -> Tensor:
        """int64 [B,2,size]: each crop's pixel rows and columns, from `uniform` [B,3] in training."""
        size, margin = self.sampling.size, self.sampling.side - self.sampling.size
        if uniform is None:
            return (margin // 2 + torch.arange(size)).repeat(batch, 2, 1)
        pixels = (uniform[:, :2, None] * (margin + 1)).astype(np.int64) + np.arange(size)
        flipped = uniform[:, 2] < self.sampling.flip
        pixels[flipped, 1] = pixels[flipped, 1, ::-1]
        return torch.from_numpy(pixels)

    def _pack(self, video: Video) -> bytes:
        """The offsets of the kept frames, then the frames."""

        def make() -> bytes:
            frames = read_video(video, self._kept, self.sampling.side)
            quality = (self._cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY)
            jpegs = [self._cv2.imencode(".jpg", frame[..., ::-1], quality)[1].tobytes() for frame in frames]
            bounds = np.cumsum([8 * (self._kept + 1), *map(len, jpegs)], dtype="<i8")
            return b"".join([bounds.tobytes(), *jpegs])

        return self.cache.get(f"frames {_CODE} {self._kept} {self.sampling.side} {identify(video)}", make)


def identify(video: Video) -> str:
    """Changes whenever the clip's frames may have."""
    return f"{video.source.path.absolute()} {video.source.stamp()} {video.start} {video.end}"


def crop(frames: Tensor, crops: Tensor) -> Tensor:
    """float32 [B,steps,3,size,size] in [0, 1], channels-last. One gather crops and flips, on the tensors' device."""
    clip, step = (torch.arange(size, device=frames.device) for size in frames.shape[:2])
    rows, columns = crops[:, 0, None, :, None], crops[:, 1, None, None, :]
    pixels = frames[clip[:, None, None, None], step[:, None, None], rows, columns]
    return (pixels / 255).permute(0, 1, 4, 2, 3)
