"""The table of file formats, and reading a clip's files through it."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fastfusion import plugins
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.options import MODALITIES, LoadOptions
from fastfusion.data.core.recording import RawClip, Recording
from fastfusion.data.core.sources import Source, Video
from fastfusion.data.formats import arrays, matlab, tables, video
from fastfusion.data.formats.format import FileFormat, Hints
from fastfusion.data.formats.frame_files import FrameFiles, sequences
from fastfusion.data.formats.names import MODALITY_WORDS, sensor_rank, words
from fastfusion.data.formats.signals import combine
from fastfusion.data.formats.skeletons import bvh, clip_json, ntu_text, openpose, ultralytics
from fastfusion.errors import InputError
from fastfusion.files import blaming

ENTRY_POINTS = "fastfusion.formats"

# A file has the first format that lists its suffix and recognises it. Plug-ins come before these.
FORMATS = (
    arrays.FORMAT,
    ultralytics.FORMAT,
    tables.FORMAT,
    ntu_text.FORMAT,
    matlab.FORMAT,
    openpose.FORMAT,
    clip_json.FORMAT,
    bvh.FORMAT,
    video.FORMAT,
)
# Formats that users have, and that another program reads better.
CONVERSIONS = {
    ".c3d": "C3D files are not read. Export them as TRC, or convert each with the ezc3d package: "
    'numpy.save("clip.npy", ezc3d.c3d("clip.c3d")["data"]["points"][:3].T)',
}


@dataclass(frozen=True)
class FileReader(Hints):
    inertial_rate: float = 50.0
    only_sensors: bool = field(default=False, kw_only=True)
    formats: list[FileFormat] = field(default_factory=lambda: [*plugins.load_all(ENTRY_POINTS, FileFormat), *FORMATS])

    @classmethod
    def of(cls, given: ClipFormat | LoadOptions) -> "FileReader":
        if isinstance(given, ClipFormat):
            layout, sensors, only_sensors = given.layout, given.sensors, given.layout is None
        else:
            layout, sensors, only_sensors = given.resolved_layout(), (), given.modalities == ("inertial",)
        return cls(
            layout,
            given.channels,
            given.inertial_rate,
            sensors=sensors,
            only_sensors=only_sensors,
            **given.column_choices,
        )

    @cached_property
    def suffixes(self) -> set[str]:
        return {suffix for form in self.formats for suffix in form.suffixes}

    def clip(self, files: Mapping[str, Sequence[Source]], modalities: Collection[str]) -> RawClip:
        for modality in ("skeleton", "rgb"):
            if modality in modalities and len(files[modality]) > 1:
                raise InputError(f"{' and '.join(map(str, files[modality]))}: a clip can have only one {modality} file")
        return RawClip(
            self.skeleton(files["skeleton"][0]) if "skeleton" in modalities else None,
            self.inertial(files["inertial"]) if "inertial" in modalities else None,
            self.video(files["rgb"][0]) if "rgb" in modalities else None,
        )

    def skeleton(self, source: Source) -> Recording:
        """From one file, or from the per-frame files that a folder or an archive holds."""
        if not isinstance(source, FrameFiles):
            if (contents := source.contents()) is None:
                return self._read("skeleton", source, self)
            clips = list(self.frame_files(contents))
            if not clips:
                raise InputError(
                    f"{source}: is a folder, and not one of numbered per-frame files; name its files, "
                    "or score labelled clips with `evaluate --data`"
                )
            if len(clips) > 1:
                raise InputError(f"{source}: holds the frames of several clips, such as {clips[0]} and {clips[1]}")
            source = clips[0]
        form, _ = self._frame_format([*source.files.values()])
        if not (form and form.read_frames):
            raise InputError(f"{source}: these files are not the frames of a clip")
        with blaming(source, ValueError):
            return form.read_frames(str(source), source.files, self)

    def frame_files(self, sources: Iterable[Source]) -> dict[FrameFiles, bool]:
        """The clips that these files could be the frames of, and for each whether they can hold nothing else."""
        alike = defaultdict(list)
        for source in sources:
            alike[source.folder, source.suffix].append(source)
        clips = [clip for files in alike.values() if self._frame_format(files)[0] for clip in sequences(files)]
        found = {clip: self._frame_format([*clip.files.values()]) for clip in clips}
        return {clip: certain for clip, (form, certain) in found.items() if form}

    def inertial(self, sources: Sequence[Source]) -> Recording:
        in_order = sorted(sources, key=lambda source: sensor_rank(source.stem))
        if not (signals := [signal for source in in_order for signal in self._read("inertial", source, self)]):
            raise InputError(f"{' and '.join(map(str, sources))}: no column is among data.sensor_columns")
        return combine(signals, self.inertial_rate)

    def video(self, source: Source) -> Video:
        """A file that the user names as a video may have any suffix: the decoder goes by its contents."""
        return self._read("rgb", source) if source.suffix in self.suffixes else video.locate(source)

    def modality_by_name(self, source: Source, name: str) -> str | None:
        """By the file's format if that holds only one, or else by the last word of `name` that tells."""
        if isinstance(source, FrameFiles):
            return "skeleton"
        if (form := self._format(source)) is None:
            return None
        if len(held := [modality for modality in MODALITIES if getattr(form, f"read_{modality}")]) == 1:
            return held[0]
        for word in reversed(words(name)):
            if MODALITY_WORDS["skeleton"].fullmatch(word):
                return "skeleton"
            if MODALITY_WORDS["inertial"].fullmatch(word):
                doubtful = word in ("sensor", "sensors", "mag")  # "sensor2" may be a camera
                return (doubtful and self.modality_by_contents(source)) or "inertial"
        return None

    def modality_by_contents(self, source: Source) -> str | None:
        """None if the format does not look, or the file cannot be read."""
        with contextlib.suppress(InputError):
            if (form := self._format(source)) and form.sniff_modality:
                return form.sniff_modality(source)
        return None

    def as_asked(self, source: Source, modality: str) -> str:
        """Many unnamed columns may be taken for a skeleton's. The user knows better, if they ask for sensors alone."""
        if self.only_sensors and modality == "skeleton":
            with contextlib.suppress(InputError):
                return modality if self.inertial([source]).sensors else "inertial"
        return modality

    def _format(self, source: Source) -> FileFormat | None:
        suffix = source.suffix
        return next((form for form in self.formats if suffix in form.suffixes and form.recognises(source)), None)

    def _frame_format(self, files: Sequence[Source]) -> tuple[FileFormat | None, bool]:
        """Judged from a few of the files, and whether that is certain. An empty one is a frame without people."""
        for form in self.formats:
            if form.read_frames and files[0].suffix in form.suffixes:
                sample = {next(filter(Source.head, files[start:]), None) for start in (0, len(files) // 2, -1)}
                if verdicts := {form.holds_frame(source) for source in sample if source} - {False}:
                    return form, True in verdicts
        return None, False

    def _read(self, modality: str, source: Source, *hints: Hints) -> Any:
        if read := getattr(self._format(source), f"read_{modality}", None):
            with blaming(source, ValueError):
                return read(source, *hints)
        if advice := CONVERSIONS.get(source.suffix):
            raise InputError(f"{source}: {advice}")
        known = {suffix: 0 for form in self.formats if getattr(form, f"read_{modality}") for suffix in form.suffixes}
        raise InputError(f"{source}: {modality} data is read from files of these formats: {', '.join(known)}")


def modality_of(path: str | Path) -> str:
    """Whether one file holds "skeleton", "inertial" or "rgb" data, by its contents or else by its name."""
    source, reader = Source(Path(path)), FileReader()
    if source.contents():
        return "skeleton"
    return reader.modality_by_contents(source) or reader.modality_by_name(source, source.stem) or "skeleton"
