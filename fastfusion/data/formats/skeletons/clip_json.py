"""The JSON form in which skeleton papers use Northwestern-UCLA."""

import json

import numpy as np

from fastfusion.data.core.recording import Recording, skeleton_recording
from fastfusion.data.core.sources import Source
from fastfusion.data.formats.format import FileFormat, Hints
from fastfusion.errors import InputError
from fastfusion.files import blaming


def _read_skeleton(source: Source, _hints: Hints) -> Recording:
    with blaming(source, ValueError, TypeError, OverflowError, what="not a readable NW-UCLA clip"):
        clip = json.loads(source.read_bytes())
        if not isinstance(clip, dict) or "skeletons" not in clip:
            raise InputError(f"{source}: a JSON clip needs the key 'skeletons', with [frames, joints, 3] values")
        return skeleton_recording(str(source), np.array(clip["skeletons"], np.float64))


FORMAT = FileFormat((".json",), _read_skeleton)
