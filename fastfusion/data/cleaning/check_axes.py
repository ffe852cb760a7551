"""Catching unnamed values that have the shape [frames, joints, channels], but are something else.

A row may list every joint's x, and then every y. Taken in threes, it still looks somewhat like joints.
"""

from pathlib import PurePath

import numpy as np

from fastfusion.data.core.anatomy import FEWEST_JOINTS, Anatomy, are_seen
from fastfusion.data.core.recording import Recording
from fastfusion.data.formats.names import MODALITY_WORDS, words
from fastfusion.errors import InputError
from fastfusion.layouts import MAX_JOINTS, Layout

_CLEARLY_TIGHTER = 1.2
_FRAMES_OF_A_CLIP = 8


def check_not_sensors(origin: object, sample: list[Recording]) -> None:
    """A few sensors of three axes have the shape of a few joints, and too few of either show no bones."""
    _, _, joints, width = sample[0].values.shape
    named = any(map(MODALITY_WORDS["skeleton"].fullmatch, words(PurePath(sample[0].origin).name)))
    if joints < FEWEST_JOINTS and width > 2 and not named:
        raise InputError(
            f"{origin}: [frames, {joints}, {width}] could be sensors or joints. For sensors, put the word imu in the "
            f'files\' names or set data.modalities to ["inertial"]; for joints, set data.channels'
        )


def check_joint_after_joint(origin: object, clips: list[np.ndarray]) -> None:
    """Needs no layout. Where channels [T,V,C] mix the axes, the points spread further and their bones are slacker."""
    if not (clips and FEWEST_JOINTS <= clips[0].shape[1] <= MAX_JOINTS):
        return
    glimpses = np.concatenate([clip[:: len(clip) // _FRAMES_OF_A_CLIP + 1] for clip in clips])
    with np.errstate(all="ignore"):
        if not (wider := _spread(glimpses) / _spread(_regrouped(glimpses))) > 1:
            return
        slack, other = (Anatomy(clip[..., :3] for clip in some).slack for some in (clips, map(_regrouped, clips)))
    # A few frames, or points that never move against each other, say too little.
    if other > 1e-4 and wider * slack / other > _CLEARLY_TIGHTER:
        raise _axis_after_axis(origin)


def check_regrouped_bones(
    origin: object, clips: list[np.ndarray], stated: Layout | None = None, misfit: float = 0
) -> None:
    """For coordinates [T,V,axes] that fit no built-in layout, and the `stated` one with this `misfit`."""
    anatomy = Anatomy(map(_regrouped, clips))
    if anatomy.fitting_layout() or (stated and anatomy.misfit(stated) < misfit / 2 and anatomy.looks_like_body()):
        raise _axis_after_axis(origin)


def _regrouped(clip: np.ndarray) -> np.ndarray:
    return clip.reshape(len(clip), clip.shape[2], -1).swapaxes(1, 2)


def _spread(poses: np.ndarray) -> np.float64:
    """The geometric mean, over the channels, of how far a frame's joints usually lie apart."""
    known = np.ma.masked_where(~are_seen(poses), poses.astype(np.float64))
    spreads = np.ma.filled(np.ma.median(known.std(1), 0), 0)
    return np.float64(np.exp(np.log(spreads + 1e-3 * spreads.max()).mean()))


def _axis_after_axis(origin: object) -> InputError:
    return InputError(
        f"{origin}: each frame seems to list the x of every joint and then the y, not joint after joint. "
        "Name the columns (x0, x1, ..., y0, y1, ...), or save arrays as [frames, joints, channels]. "
        "If it does list joint after joint, describe the joints in data.layout"
    )
