"""What the axes of an array of stacked clips are. Libraries disagree on their order, so the values have a say."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fastfusion.data.core.anatomy import FEWEST_JOINTS
from fastfusion.data.core.recording import RawClip
from fastfusion.data.formats import arrays, npy
from fastfusion.data.formats.format import Hints
from fastfusion.data.formats.signals import Signal, combine
from fastfusion.data.formats.tables.modality import modality_of_rows
from fastfusion.data.formats.tables.trends import time_is_last
from fastfusion.errors import InputError
from fastfusion.layouts import BY_JOINT_COUNT

_SAMPLE = 32
_USUAL_ORDER = ("persons", "frames", "samples", "sensors", "joints", "channels", "joints × channels")


@dataclass(frozen=True)
class Axes:
    """`stored` names a clip's axes, in the array's order. `spare` is one of length 1 that means nothing."""

    stored: tuple[str, ...]
    hints: Hints
    spare: tuple[int, ...] = ()

    @property
    def modality(self) -> str:
        return "inertial" if "samples" in self.stored else "skeleton"

    def by_time(self, values: np.ndarray) -> np.ndarray:
        """One row for each frame or sample."""
        time = self.stored.index("samples" if self.modality == "inertial" else "frames")
        values = np.moveaxis(values.squeeze(self.spare), time, 0)
        return values.reshape(len(values), -1)

    def clip(self, origin: str, values: np.ndarray) -> RawClip:
        order = [self.stored.index(name) for name in _USUAL_ORDER if name in self.stored]
        values = values.squeeze(self.spare).transpose(order)
        if self.modality == "inertial":
            return RawClip(inertial=combine([Signal.of_array(origin, values, self.hints.sensor_columns)]))
        return RawClip(arrays.skeleton_of(origin, values, self.hints))


def settle_axes(rows: npy.Rows, hints: Hints, modalities: Collection[str] | None) -> Axes:
    """`modalities` are those that the user asks for, if any."""
    stored: tuple[str, ...]
    asked = {"skeleton", "inertial"} & set(modalities or ())
    # 2D convolutions want an axis of length 1 beside a sensor's samples. Still poses have one too, for their frame.
    is_pose = asked == {"skeleton"} or hints.layout or BY_JOINT_COUNT.keys() & rows.shape
    spare = (
        (rows.shape.index(1),)
        if len(rows.shape) == 3 and 1 in rows.shape and (asked == {"inertial"} or not is_pose)
        else ()
    )
    match [length for axis, length in enumerate(rows.shape) if axis not in spare]:
        case (_, _):
            sample = np.stack([rows[n].squeeze(spare) for n in range(0, len(rows), len(rows) // _SAMPLE + 1)])
            if channels_first := time_is_last(sample):
                sample = sample.swapaxes(1, 2)
            modality = asked.pop() if len(asked) == 1 else _modality(sample, hints)
            stored = ("samples", "channels") if modality == "inertial" else ("frames", "joints × channels")
            stored = stored[::-1] if channels_first else stored
        case (_, sensors, axes) if asked == {"inertial"} and max(sensors, axes) < FEWEST_JOINTS:
            stored = ("samples", "sensors", "channels")
        case (_, _, 2 | 3 | 4):
            stored = ("frames", "joints", "channels")
        case (2 | 3 | 4, _, _):
            stored = ("channels", "frames", "joints")
        case (2 | 3 | 4, _, _, 1) | (3, _, _, 2) if rows.shape[3] == 1 or hints.channels != "xy":  # as in ST-GCN
            stored = ("channels", "frames", "joints", "persons")
        case (_, _, _, 2 | 3 | 4):
            stored = ("persons", "frames", "joints", "channels")
        case _:
            raise InputError(
                f"{rows.source}: {[len(rows), *rows.shape]} is neither [clips, samples, channels] nor "
                "[clips, frames, joints, 2-4 channels]"
            )
    return Axes(stored, hints, spare)


def _modality(sample: np.ndarray, hints: Hints) -> str:
    """Of clips [N,T,width]. Those that do not divide into joints are sensor channels."""
    try:
        arrays.skeleton_of("", np.concatenate(sample), hints)
    except InputError:
        return "inertial"
    return "skeleton" if hints.layout else statistics.mode(modality_of_rows(clip * 1.0) for clip in sample[:7])
