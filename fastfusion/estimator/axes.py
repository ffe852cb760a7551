"""What the axes of clips in memory are: as stated, else as the clips leave no doubt about, else a question.

A clip's axes are letters: T is time, C channels, V joints, P persons and S sensors. Only skeletons have V.
"""

import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from fastfusion.data.core.anatomy import FEWEST_JOINTS
from fastfusion.data.formats.tables.flat_rows import NARROWEST_SKELETON
from fastfusion.data.formats.tables.modality import modality_of_rows
from fastfusion.errors import InputError
from fastfusion.layouts import BY_JOINT_COUNT

StatedAxes = str | Mapping[str, str] | None

USUAL = {"skeleton": "PTVC", "inertial": "TC"}
_ORDERS = {"skeleton": "PTVC", "inertial": "TSC"}
_NEEDED = {"skeleton": "TVC", "inertial": "T"}
_SAMPLE = 32
_FAR_LONGER = 4
_CLEARLY_SMOOTHER = 0.5


def stated_axes(axes: StatedAxes) -> dict[str, str]:
    """The parameter `axes`, by modality."""
    if not isinstance(axes, Mapping):
        axes = {} if axes is None else {"skeleton" if "V" in str(axes).upper() else "inertial": axes}
    stated = {modality: str(letters).upper() for modality, letters in axes.items()}
    for modality, letters in stated.items():
        if modality not in USUAL:
            raise InputError(f"axes: the keys are {' and '.join(USUAL)}, not {modality!r}")
        if len(set(letters)) < len(letters) or not set(_NEEDED[modality]) <= set(letters) <= set(_ORDERS[modality]):
            raise InputError(
                f"axes={axes[modality]!r}: name each axis of one clip, as in 'TC' or 'CT' for sensors, and 'TVC' or "
                "'CTVP' for skeletons. T is time, C channels, V joints, P persons and S sensors"
            )
    return {modality: "PTVC" if letters == "TVC" else letters for modality, letters in stated.items()}


def in_usual_order(origin: str, array: np.ndarray, modality: str, axes: str) -> np.ndarray:
    """[T,V,C] or [P,T,V,C] for a skeleton, whose P is optional, and [T,C] for sensors."""
    held = axes if array.ndim == len(axes) else axes.replace("P", "")
    if array.ndim != len(held):
        raise InputError(f"{origin}: has the shape {list(array.shape)}, but its {modality} axes must be {axes}")
    if not array.size:
        raise InputError(f"{origin}: is empty, with the shape {list(array.shape)}")
    array = array.transpose([held.index(letter) for letter in _ORDERS[modality] if letter in held])
    return array if modality == "skeleton" else array.reshape(len(array), -1)


def evident_modality(arrays: Sequence[np.ndarray]) -> str:
    """Of clips that do not name theirs."""
    shape = statistics.mode(array.shape for array in arrays)
    if len(shape) < 2:
        raise _question(
            shape,
            "X must hold a whole clip, such as [time, channels], for each label. Reshape it, or pass axes='T' if each "
            "row is one channel over time",
        )
    if len(shape) == 3 and max(shape[1:]) < FEWEST_JOINTS:
        raise _question(shape, "pass axes='TSC' for [time, sensors, axes], or axes='TVC' for [time, joints, channels]")
    if len(shape) > 2:
        return "skeleton"
    axes = evident_axes(arrays, "inertial")
    sample = [array if axes == "TC" else array.T for array in _sample(arrays, 2)]
    if sample[0].shape[1] >= NARROWEST_SKELETON and statistics.mode(map(modality_of_rows, sample[:7])) == "skeleton":
        raise _question(
            shape, f"pass axes={axes!r} if they are sensor channels. Reshape skeletons to [time, joints, channels]"
        )
    return "inertial"


def evident_axes(arrays: Sequence[np.ndarray], modality: str) -> str:
    return _skeleton_axes(arrays) if modality == "skeleton" else _sensor_axes(arrays)


def _skeleton_axes(arrays: Sequence[np.ndarray]) -> str:
    """Only the usual order is taken unasked."""
    shape = statistics.mode(array.shape for array in arrays)
    if len(shape) in (3, 4) and 2 <= shape[-1] <= 4 and not (len(shape) == 3 and 2 <= shape[0] <= 4):
        sample = [array if array.ndim == 3 else array[0] for array in _sample(arrays, len(shape))]
        frames, joints = (len({array.shape[axis] for array in sample}) for axis in (0, 1))
        smoother, looks_swapped = (
            _smoother_axis(sample),
            shape[-3] in BY_JOINT_COUNT and shape[-2] not in BY_JOINT_COUNT,
        )
        if frames > joints or (frames == joints and (smoother == 0 or (smoother is None and not looks_swapped))):
            return USUAL["skeleton"]
    if len(shape) not in (3, 4):
        raise _question(shape, "reshape skeletons to [time, joints, channels]")
    example = "'TVC', 'CTV' or 'VTC'" if len(shape) == 3 else "'CTVP' or 'TPVC'"
    raise _question(
        shape, f"they do not look like [time, joints, channels]. Name the axes with a parameter such as axes={example}"
    )


def _sensor_axes(arrays: Sequence[np.ndarray]) -> str:
    """Time is the axis whose length differs between clips, or else the longer one if the values agree."""
    shape = statistics.mode(array.shape for array in arrays)
    if len(shape) != 2:
        raise _question(shape, "sensor clips are [time, channels]; pass axes='T' for one channel, or axes='TSC'")
    firsts, lasts = (len({array.shape[axis] for array in arrays if array.ndim == 2}) for axis in (0, 1))
    first, last = shape
    if firsts > lasts or first >= _FAR_LONGER * last:
        return "TC"
    if firsts < lasts and first < last:
        return "CT"
    smoother = _smoother_axis(_sample(arrays, 2))
    if smoother == 0 or (smoother is None and first >= 2 * last):
        return "TC"
    if last > first and (smoother == 1 or first == 1):
        return "CT"
    raise _question(shape, "pass axes='TC' for [time, channels], or axes='CT' for [channels, time]")


def _sample(arrays: Sequence[np.ndarray], ndim: int) -> list[np.ndarray]:
    usable = [array for array in arrays if array.ndim == ndim and array.size]
    if not usable:
        raise InputError("the clips are empty")
    return [array.astype(np.float64) for array in usable[:: len(usable) // _SAMPLE + 1]]


def _smoother_axis(sample: list[np.ndarray]) -> int | None:
    """Along which of the first two axes neighbours are clearly more alike, as moments are."""
    shape = statistics.mode(array.shape for array in sample)
    if min(shape[:2]) < 2:
        return None
    values = np.nan_to_num([array for array in sample if array.shape == shape], posinf=0, neginf=0)
    values -= values.mean(0)  # or channels whose offsets rise steadily would look smooth
    first, second = (
        np.square(np.diff(values, axis=axis)).mean() / (values.var(axis, ddof=1).mean() + 1e-300) for axis in (1, 2)
    )
    return 0 if first < _CLEARLY_SMOOTHER * second else 1 if second < _CLEARLY_SMOOTHER * first else None


def _question(shape: tuple[int, ...], advice: str) -> InputError:
    return InputError(f"the axes of clips with the shape {list(shape)} are unclear: {advice}")
