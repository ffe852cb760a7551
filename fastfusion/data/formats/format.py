"""What a file format provides. registry.py holds the table of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from fastfusion.data.core.options import ColumnChoices
from fastfusion.data.core.recording import Recording
from fastfusion.data.core.sources import Source, Video
from fastfusion.data.formats.signals import Signal
from fastfusion.layouts import Layout


@dataclass(frozen=True)
class Hints(ColumnChoices):
    """What the user has said about the files, if anything."""

    layout: Layout | None = None
    channels: str | None = None
    sensors: tuple[str, ...] = field(default=(), kw_only=True)  # the channels of a trained model


FramesReader = Callable[[str, Mapping[int, Source], Hints], Recording]


@dataclass(frozen=True)
class FileFormat:
    """A reader for each modality that the format can hold. Readers raise InputError, naming the file.

    Attributes:
        suffixes: in lower case, with the dot.
        sniff_modality: for a format with several readers, which one a file is for. It should read little of the file.
        recognises: for a format that shares a suffix with a later one, whether a file is its own.
        read_frames: for a format with a file for each frame, one clip from its name and its files by frame number.
        holds_frame: whether a file is such a frame. None if it could also be a whole clip.
    """

    suffixes: tuple[str, ...]
    read_skeleton: Callable[[Source, Hints], Recording] | None = None
    read_inertial: Callable[[Source, Hints], Sequence[Signal]] | None = None
    read_rgb: Callable[[Source], Video] | None = None
    sniff_modality: Callable[[Source], str] | None = None
    recognises: Callable[[Source], bool] = lambda _source: True
    read_frames: FramesReader | None = None
    holds_frame: Callable[[Source], bool | None] = lambda _source: False

    @staticmethod
    def of_frames(suffix: str, read_frames: FramesReader, recognises: Callable[[Source], bool]) -> "FileFormat":
        """A format whose every file is one frame. Given alone, it is a clip of that frame."""
        return FileFormat(
            (suffix,),
            lambda source, hints: read_frames(str(source), {0: source}, hints),
            recognises=recognises,
            read_frames=read_frames,
            holds_frame=recognises,
        )
