"""What the axes of an array of stacked clips are. Libraries disagree on their order, so the values have a say."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fastfusion.data.core.recording import RawClip
from fastfusion.data.formats import arrays, npy
from fastfusion.data.formats.format import Hints
from fastfusion.data.formats.signals import Signal, combine
from fastfusion.data.formats.tables import modality_of_rows
from fastfusion.errors import InputError

_SAMPLE = 32
_USUAL_ORDER = ("persons", "frames", "samples", "joints", "channels", "joints × channels")


@dataclass(frozen=True)
class Axes:
    """`stored` names a clip's axes, in the array's order."""

    stored: tuple[str, ...]
    hints: Hints

    @property
    def modality(self) -> str:
        return "inertial" if "samples" in self.stored else "skeleton"

    def by_time(self, values: np.ndarray) -> np.ndarray:
        """One row for each frame or sample."""
        values = np.moveaxis(values, self.stored.index("samples" if self.modality == "inertial" else "frames"), 0)
        return values.reshape(len(values), -1)

    def clip(self, origin: str, values: np.ndarray) -> RawClip:
        values = values.transpose([self.stored.index(name) for name in _USUAL_ORDER if name in self.stored])
        if self.modality == "inertial":
            return RawClip(inertial=combine([Signal.of_array(origin, values, self.hints.sensor_columns)]))
        return RawClip(arrays.skeleton_of(origin, values, self.hints))


def settle_axes(rows: npy.Rows, hints: Hints, modalities: Collection[str] | None) -> Axes:
    """`modalities` are those that the user asks for, if any."""
    stored: tuple[str, ...]
    match rows.shape:
        case (_, _):
            sample = np.stack([rows[number] for number in range(0, len(rows), len(rows) // _SAMPLE + 1)])
            if channels_first := _time_is_last(sample):
                sample = sample.swapaxes(1, 2)
            asked = {"skeleton", "inertial"} & set(modalities or ())
            modality = asked.pop() if len(asked) == 1 else _modality(sample, hints)
            stored = ("samples", "channels") if modality == "inertial" else ("frames", "joints × channels")
            stored = stored[::-1] if channels_first else stored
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
    return Axes(stored, hints)


def _modality(sample: np.ndarray, hints: Hints) -> str:
    """Of clips [N,T,width]. Those that do not divide into joints are sensor channels."""
    try:
        arrays.skeleton_of("", np.concatenate(sample), hints)
    except InputError:
        return "inertial"
    return "skeleton" if hints.layout else statistics.mode(modality_of_rows(clip * 1.0) for clip in sample[:7])


def _time_is_last(sample: np.ndarray) -> bool:
    """Whether [N,a,b] is [clips, channels, samples], as in aeon and PyTorch. A signal changes gradually with time."""
    _, first, last = sample.shape
    if first == 1 or last <= first:
        return first == 1
    with np.errstate(all="ignore"):
        values = np.nan_to_num(sample.astype(np.float64), posinf=0, neginf=0)
        along_first, along_last = (np.abs(np.diff(values, axis=axis)).mean() for axis in (1, 2))
    # Signals that are like noise, as those of muscles are, leave only the lengths to go by.
    return bool(along_last < 0.7 * along_first or (last > 8 * first and along_last < 1.2 * along_first))
