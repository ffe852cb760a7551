"""UTD-MHAD (Chen, Jafari and Kehtarnavaz, ICIP 2015): skeletons, inertial data and the places of its videos."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection

import numpy as np

from fastfusion.data.core.catalogue import Catalogue, Entry, choose_split, matching
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.recording import RawClip, Recording, inertial_recording, skeleton_recording
from fastfusion.data.core.sources import Source, Video
from fastfusion.data.formats.matlab import read_variable
from fastfusion.errors import InputError
from fastfusion.layouts import KINECT20

PATTERN = re.compile(
    r"a([1-9]|1[0-9]|2[0-7])_s([1-8])_t([0-9])_(skeleton\.mat|inertial\.mat|color\.(?:avi|mp4))",
    re.IGNORECASE,
)
# fmt: off
CLASSES = (
    "swipe_left", "swipe_right", "wave", "clap", "throw", "cross_arms", "basketball_shoot", "draw_x",
    "circle_clockwise", "circle_counter_clockwise", "triangle", "bowling", "boxing", "baseball_swing",
    "tennis_forehand", "arm_curl", "tennis_serve", "push", "knock", "catch", "pick_up_and_throw", "jog", "walk",
    "sit_to_stand", "stand_to_sit", "lunge", "squat",
)
# fmt: on
_SPLITS = {
    "odd-even": (("train", "test") * 4, "Subjects 1, 3, 5 and 7 train; subjects 2, 4, 6 and 8 test."),
    "6-1-1": (("train",) * 6 + ("val", "test"), "Subjects 1 to 6 train, subject 7 validates and subject 8 tests."),
}
_MODALITIES = {"skeleton": "skeleton", "inertial": "inertial", "color": "rgb"}
_KINECT20_ORDER = [3, 2, 1, 0, *range(4, 20)]  # the files run from the head down


def read_skeleton(source: Source) -> Recording:
    joints = np.atleast_3d(read_variable(source, "d_skel"))  # MATLAB drops a last axis of one frame
    if joints.shape[:2] != (20, 3) or joints.ndim != 3:
        raise InputError(f"{source}: d_skel must be [20, 3, frames], not {list(joints.shape)}")
    return skeleton_recording(str(source), joints.transpose(2, 0, 1)[:, _KINECT20_ORDER], "xyz")


def read_inertial(source: Source) -> Recording:
    return inertial_recording(str(source), read_variable(source, "d_iner"))


def provenance(name: str) -> tuple[str, str] | None:
    """The subject and the recording of a clip whose name starts as this benchmark's do."""
    match = re.match(r"a[0-9]+_s([0-9]+)_t[0-9]+", name.lower())
    return (match[1], match[0]) if match else None


def _read(files: dict[str, Source], modalities: Collection[str]) -> RawClip:
    return RawClip(
        read_skeleton(files["skeleton"]) if "skeleton" in modalities else None,
        read_inertial(files["inertial"]) if "inertial" in modalities else None,
        Video(files["rgb"]) if "rgb" in modalities else None,
    )


def catalogue(origin: object, sources: list[Source], split: str | None) -> Catalogue:
    sides, rule = _SPLITS[choose_split(origin, split, _SPLITS)]
    found = [
        (match, source, _MODALITIES[match[4].lower().partition(".")[0]]) for match, source in matching(sources, PATTERN)
    ]
    # Where a clip exists twice, as in an archive and its unpacked folder, the fuller collection supplies it.
    sizes = Counter((source.folder, modality) for _, source, modality in found)
    clips: dict[tuple[int, ...], dict[str, Source]] = defaultdict(dict)
    for match, source, modality in sorted(found, key=lambda item: -sizes[item[1].folder, item[2]]):
        clips[tuple(map(int, match.groups()[:3]))].setdefault(modality, source)
    entries = [
        Entry(
            f"a{action}_s{subject}_t{trial}",
            CLASSES[action - 1],
            files.keys(),
            functools.partial(_read, files),
            subject=str(subject),
            split=sides[subject - 1],
        )
        for (action, subject, trial), files in sorted(clips.items())
    ]
    sensors = 6 if any("inertial" in files for files in clips.values()) else 0
    return Catalogue("utd-mhad", entries, CLASSES, rule, ClipFormat(KINECT20, inertial_channels=sensors))
