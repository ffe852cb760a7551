"""Clips in .npy arrays: one for a whole clip, or one for each of its frames."""

import contextlib
import dataclasses
from collections.abc import Mapping

import numpy as np

from fastfusion.data.core.recording import Recording, user_array
from fastfusion.data.core.sources import Source
from fastfusion.data.formats.format import FileFormat, Hints
from fastfusion.data.formats.names import MODALITY_WORDS, words
from fastfusion.data.formats.npy import read_array, read_header
from fastfusion.data.formats.signals import Signal
from fastfusion.data.formats.skeletons.holistic import body_and_hands
from fastfusion.data.formats.skeletons.people import Person, gather
from fastfusion.data.formats.tables.flat_rows import NARROWEST_SKELETON, unflatten
from fastfusion.data.formats.tables.modality import modality_of_rows
from fastfusion.errors import InputError
from fastfusion.layouts import MAX_JOINTS

_SNIFFED_ROWS = 200


def skeleton_of(origin: str, array: np.ndarray, hints: Hints) -> Recording:
    if array.ndim != 2:
        return user_array(origin, array)
    if (joints := body_and_hands(array)) is not None:
        return dataclasses.replace(user_array(origin, joints), channels="xyz")
    return user_array(origin, unflatten(origin, array, hints.layout, hints.channels))


def _shape(source: Source) -> tuple[int, ...]:
    with source.open() as file:
        return read_header(source, file).shape


def _sniff_modality(source: Source) -> str:
    shape = _shape(source)
    if len(shape) != 2:
        return "skeleton"
    return "inertial" if shape[1] < NARROWEST_SKELETON else modality_of_rows(read_array(source)[:_SNIFFED_ROWS] * 1.0)


def _holds_frame(source: Source) -> bool | None:
    """[joints, channels] could also be a short sensor recording, and [persons, joints, channels] a short clip."""
    if not any(map(MODALITY_WORDS["inertial"].fullmatch, [*words(source.stem), source.folder_name])):
        with contextlib.suppress(InputError):
            match _shape(source):
                case (0,):
                    return None
                case (width,) if width >= NARROWEST_SKELETON:
                    return True
                case (1, width) if width >= NARROWEST_SKELETON:
                    return None
                case (joints, 2 | 3 | 4) | (0 | 1 | 2, joints, 2 | 3 | 4) if joints <= MAX_JOINTS:
                    return None
    return False


def _read_frames(origin: str, files: Mapping[int, Source], hints: Hints) -> Recording:
    frames = {}
    for frame, source in files.items():
        array = read_array(source)
        if array.ndim not in (1, 2, 3):
            raise InputError(f"{source}: one frame is [joints, channels], flat or per person, not {list(array.shape)}")
        poses = array if array.ndim == 3 else [np.squeeze(array)]
        frames[frame] = [Person(pose.astype(np.float64)) for pose in poses if pose.size]
    seen = [people for people in frames.values() if people]
    channels = None
    if len({person.pose.shape for people in seen for person in people}) == 1:
        # All frames together show best how a flat row divides into joints.
        joints = skeleton_of(origin, np.stack([person.pose for people in seen for person in people]), hints)
        divided, channels = iter(joints.values[0]), joints.channels
        frames = {frame: [Person(next(divided)) for _ in people] for frame, people in frames.items()}
    recording = gather(origin, frames, channels)
    return recording if len(recording.values) > 1 else dataclasses.replace(recording, tracks=None)


FORMAT = FileFormat(
    (".npy",),
    lambda source, hints: skeleton_of(str(source), read_array(source), hints),
    lambda source, hints: [Signal.of_array(str(source), read_array(source), hints.sensor_columns)],
    sniff_modality=_sniff_modality,
    read_frames=_read_frames,
    holds_frame=_holds_frame,
)
