"""Video files, which need the `video` extra: timeline.py finds their frames, and decode.py reads a few of them."""

from fastfusion.data.core.sources import Source, Video
from fastfusion.data.formats.format import FileFormat
from fastfusion.data.formats.video.decode import read_video
from fastfusion.data.formats.video.timeline import opencv
from fastfusion.errors import InputError

__all__ = ["FORMAT", "locate", "opencv", "read_video"]


def locate(source: Source) -> Video:
    """Frames are decoded later, when a sampler knows which it needs."""
    if not source.size():
        raise InputError(f"{source}: the file is empty")
    return Video(source)


FORMAT = FileFormat((".avi", ".mp4", ".mov", ".mkv", ".webm", ".m4v"), read_rgb=locate)
