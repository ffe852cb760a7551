"""UTD-MHAD's MATLAB files, which hold a skeleton in d_skel or inertial data in d_iner."""

import numpy as np

from fastfusion.data.core.recording import Recording, skeleton_recording
from fastfusion.data.core.sources import Source
from fastfusion.data.formats.format import FileFormat, Hints
from fastfusion.data.formats.matlab import read_variable
from fastfusion.data.formats.signals import Signal
from fastfusion.errors import InputError

_KINECT20_ORDER = [3, 2, 1, 0, *range(4, 20)]  # the files run from the head down


def _read_skeleton(source: Source, _hints: Hints) -> Recording:
    joints = np.atleast_3d(read_variable(source, "d_skel"))  # MATLAB drops a last axis of one frame
    if joints.shape[:2] != (20, 3) or joints.ndim != 3:
        raise InputError(f"{source}: d_skel must be [20, 3, frames], not {list(joints.shape)}")
    return skeleton_recording(str(source), joints.transpose(2, 0, 1)[:, _KINECT20_ORDER], "xyz")


def _sniff_modality(source: Source) -> str:
    return "skeleton" if read_variable(source, "d_skel", "d_iner").shape[:2] == (20, 3) else "inertial"


FORMAT = FileFormat(
    (".mat",),
    _read_skeleton,
    lambda source: [Signal(str(source), read_variable(source, "d_iner"))],
    sniff_modality=_sniff_modality,
)
