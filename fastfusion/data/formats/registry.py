"""One clip's files, in any supported format."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.recording import RawClip, Recording, inertial_recording, user_array
from fastfusion.data.core.sources import VIDEO_SUFFIXES, Source, Video
from fastfusion.data.datasets import ntu, nw_ucla, utd_mhad
from fastfusion.data.formats import npy
from fastfusion.data.formats.tables import table
from fastfusion.data.formats.tables.columns import sort_columns
from fastfusion.data.formats.tables.flat_rows import unflatten
from fastfusion.data.formats.tables.pose_table import read_poses
from fastfusion.data.formats.tables.sensor_table import SENSOR_WORD, Signal, combine, read_signals, sensor_rank
from fastfusion.errors import InputError
from fastfusion.layouts import Layout

_BENCHMARK_READERS = {".skeleton": ntu.read_skeleton, ".mat": utd_mhad.read_skeleton, ".json": nw_ucla.read_skeleton}
SUFFIXES = (".npy", *table.SUFFIXES, *_BENCHMARK_READERS, *VIDEO_SUFFIXES)
MODALITY_WORDS = {
    "skeleton": re.compile(r"skeletons?|poses?|keypoints|landmarks|joints", re.IGNORECASE),
    "inertial": re.compile(rf"inertial|imu|sensors?|{SENSOR_WORD.pattern}", re.IGNORECASE),
    "rgb": re.compile(r"rgb|colou?r|videos?", re.IGNORECASE),
}
_NARROWEST_SKELETON = 24  # columns


@dataclass(frozen=True)
class FileReader:
    """Reads files with what the user has said about them, if anything."""

    layout: Layout | None = None
    channels: str | None = None
    inertial_rate: float = 50.0

    @classmethod
    def of(cls, clip_format: ClipFormat) -> "FileReader":
        return cls(clip_format.layout, clip_format.channels, clip_format.inertial_rate)

    def skeleton(self, source: Source) -> Recording:
        if source.suffix in _BENCHMARK_READERS:
            return _BENCHMARK_READERS[source.suffix](source)
        if source.suffix in table.SUFFIXES:
            return read_poses(table.read_table(source), self.layout, self.channels)
        if source.suffix != ".npy":
            known = ", ".join((".npy", *table.SUFFIXES, *_BENCHMARK_READERS))
            raise InputError(f"{source}: a skeleton file must be one of {known}")
        array = npy.read_array(source)
        if array.ndim == 2:
            array = unflatten(str(source), array, self.layout, self.channels)
        return user_array(str(source), array)

    def inertial(self, sources: Sequence[Source]) -> Recording:
        in_order = sorted(sources, key=lambda source: sensor_rank(source.stem))
        return combine([signal for source in in_order for signal in _signals(source)], self.inertial_rate)

    def clip(self, files: Mapping[str, Sequence[Source]], modalities: Collection[str]) -> RawClip:
        for modality in ("skeleton", "rgb"):
            if modality in modalities and len(files[modality]) > 1:
                raise InputError(f"{' and '.join(map(str, files[modality]))}: a clip can have only one {modality} file")
        return RawClip(
            self.skeleton(files["skeleton"][0]) if "skeleton" in modalities else None,
            self.inertial(files["inertial"]) if "inertial" in modalities else None,
            _video(files["rgb"][0]) if "rgb" in modalities else None,
        )


def _signals(source: Source) -> list[Signal]:
    if source.suffix in table.SUFFIXES:
        return read_signals(table.read_table(source), source.stem)
    if source.suffix == ".mat":
        recording = utd_mhad.read_inertial(source)
    elif source.suffix == ".npy":
        recording = inertial_recording(str(source), npy.read_array(source))
    else:
        raise InputError(f"{source}: an inertial file must be one of {', '.join(('.npy', '.mat', *table.SUFFIXES))}")
    return [Signal(str(source), recording.values[0, :, 0])]


def _video(source: Source) -> Video:
    if not source.size():
        raise InputError(f"{source}: the file is empty")
    return Video(source)


def modality_by_name(source: Source, name: str) -> str | None:
    """By the file's suffix, or by the last word of `name` that tells."""
    if source.suffix in VIDEO_SUFFIXES:
        return "rgb"
    if source.suffix in (".skeleton", ".json"):
        return "skeleton"
    for word in reversed(table.words(name)):
        for modality in ("skeleton", "inertial"):
            if MODALITY_WORDS[modality].fullmatch(word):
                # "sensor2" may be a camera, and an array's shape is quick to check.
                doubtful = modality == "inertial" and (source.suffix == ".npy" or word in ("sensor", "sensors", "mag"))
                return (doubtful and modality_by_contents(source)) or modality
    return None


def modality_by_contents(source: Source) -> str | None:
    """None if the file cannot be read."""
    with contextlib.suppress(InputError):
        if source.suffix == ".npy":
            with source.open() as file:
                shape = npy.read_header(source, file).shape
            return "inertial" if len(shape) == 2 and shape[1] < _NARROWEST_SKELETON else "skeleton"
        if source.suffix == ".mat":
            with contextlib.suppress(InputError):
                utd_mhad.read_inertial(source)
                return "inertial"
            utd_mhad.read_skeleton(source)
            return "skeleton"
        contents = table.read_table(source)
        columns = sort_columns(contents)
        sensors = any(SENSOR_WORD.fullmatch(word) for name in contents.header or () for word in table.words(name))
        narrow = len(columns.features) < _NARROWEST_SKELETON and "joint" not in columns.roles
        return "inertial" if sensors or narrow else "skeleton"
    return None
