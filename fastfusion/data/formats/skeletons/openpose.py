"""OpenPose's `--write_json`: a file for each frame, with a list of people in no particular order."""

import dataclasses
import re
from collections.abc import Mapping

from fastfusion.data.core.recording import Recording
from fastfusion.data.core.sources import Source
from fastfusion.data.formats.format import FileFormat, Hints
from fastfusion.data.formats.skeletons.people import Person, gather, parse_json, person_of
from fastfusion.errors import InputError
from fastfusion.files import blaming
from fastfusion.layouts import OPENPOSE18, OPENPOSE25

_OPENING = re.compile(rb'[^\[{]*\{[^\[{]*"people"\s*:')
_LAYOUTS = {layout.joints: layout for layout in (OPENPOSE18, OPENPOSE25)}


def _recognises(source: Source) -> bool:
    return bool(_OPENING.match(source.head()))


def _people(source: Source) -> list[Person]:
    with blaming(source, ValueError, TypeError, KeyError, AttributeError, OverflowError, what="not OpenPose's JSON"):
        people = []
        for person in parse_json(source)["people"]:
            # The second name is that of early versions.
            if (keypoints := person.get("pose_keypoints_2d", person.get("pose_keypoints"))) is None:
                raise InputError(f"{source}: a person has no pose_keypoints_2d")
            if keypoints:
                people.append(person_of(keypoints, person.get("person_id")))
        return people


def _read_frames(origin: str, files: Mapping[int, Source], _hints: Hints) -> Recording:
    recording = gather(origin, {frame: _people(source) for frame, source in files.items()}, "xyc")
    return dataclasses.replace(recording, layout=_LAYOUTS.get(recording.values.shape[2]))


FORMAT = FileFormat.of_frames(".json", _read_frames, _recognises)
