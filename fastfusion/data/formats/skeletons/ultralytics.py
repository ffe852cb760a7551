"""Ultralytics YOLO's `save_txt`: a file for each frame in which somebody is seen, and a line for each person.

A line holds the class, the box's centre and size, and the keypoints, all as shares of the image's sides. The box's
confidence and the track's ID may follow.
"""

import re
from collections.abc import Mapping

import numpy as np

from fastfusion.data.core.recording import Recording
from fastfusion.data.core.sources import Source
from fastfusion.data.formats.format import FileFormat, Hints
from fastfusion.data.formats.skeletons.people import Person, gather
from fastfusion.errors import InputError
from fastfusion.files import blaming

_CLASS_AND_BOX = re.compile(r"([0-9]{1,3})(?:[ \t]+(?:[01](?:\.[0-9]*)?|[0-9.]+e-[0-9]+)){4}[ \t]")
_BEFORE_KEYPOINTS = 5
_USUAL_JOINTS = (17, 21)  # of its models for bodies and for hands


def _shape(width: int, joint_counts: tuple[int, ...]) -> tuple[int, int] | None:
    """The joints and channels in a line of so many values."""
    shapes = [(joints, size) for joints in joint_counts for size in (3, 2)]
    return next((shape for shape in shapes if 0 <= width - _BEFORE_KEYPOINTS - shape[0] * shape[1] <= 2), None)


def _recognises(source: Source) -> bool:
    """A table of frames may begin with a small whole number too, but that one counts up."""
    first, *others = source.head().decode("utf-8-sig", "replace").strip().splitlines() or [""]
    if not (match := _CLASS_AND_BOX.match(first)) or any(line.split()[:1] not in ([match[1]], []) for line in others):
        return False
    width = len(first.split())
    return width > _BEFORE_KEYPOINTS + 2 if source.folder_name == "labels" else bool(_shape(width, _USUAL_JOINTS[:1]))


def _people(source: Source, hints: Hints) -> list[Person]:
    with blaming(source, ValueError, what="not Ultralytics' keypoints"):
        lines = [np.array(line.split(), np.float64) for line in source.read_bytes().decode("utf-8-sig").splitlines()]
    people, counts = [], (hints.layout.joints,) if hints.layout else _USUAL_JOINTS
    for values in filter(len, lines):
        if (shape := _shape(len(values), counts)) is None:
            raise InputError(
                f"{source}: a line of {len(values)} values is not a class, a box and {counts[0]} keypoints. "
                "For a model with other keypoints, give its layout in data.layout"
            )
        _, keypoints, rest = np.split(values, [_BEFORE_KEYPOINTS, _BEFORE_KEYPOINTS + shape[0] * shape[1]])
        # IDs count from 1, and a confidence is less.
        people.append(Person(keypoints.reshape(shape), rest[-1] if len(rest) and rest[-1] >= 1 else None))
    return people


def _read_frames(origin: str, files: Mapping[int, Source], hints: Hints) -> Recording:
    frames = {frame: _people(source, hints) for frame, source in files.items()}
    scored = any(person.pose.shape[1] == 3 for people in frames.values() for person in people)
    return gather(origin, frames, "xyc" if scored else "xy")


FORMAT = FileFormat.of_frames(".txt", _read_frames, _recognises)
