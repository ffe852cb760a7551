"""Northwestern-UCLA (Wang et al., CVPR 2014), in the JSON form that skeleton papers use."""

import functools
import json
import re
from collections.abc import Collection

import numpy as np

from fastfusion.data.core.catalogue import Catalogue, Entry, choose_split, matching
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.recording import RawClip, Recording, skeleton_recording
from fastfusion.data.core.sources import Source, blaming
from fastfusion.errors import InputError
from fastfusion.layouts import KINECT20

_ACTIONS = {
    "01": "pick_up_with_one_hand",
    "02": "pick_up_with_two_hands",
    "03": "drop_trash",
    "04": "walk_around",
    "05": "sit_down",
    "06": "stand_up",
    "08": "donning",
    "09": "doffing",
    "11": "throw",
    "12": "carry",
}
_SPLITS = {
    "xview": (("train", "train", "test"), "Views 1 and 2 train; view 3 tests."),
    "xview-validation": (("train", "val", "test"), "View 1 trains, view 2 validates and view 3 tests."),
}
PATTERN = re.compile(rf"a({'|'.join(_ACTIONS)})_s[0-9]{{2}}_e[0-9]{{2}}_v0([123])\.json", re.IGNORECASE)


def read_skeleton(source: Source) -> Recording:
    with blaming(source, ValueError, TypeError, OverflowError, what="not a readable NW-UCLA clip"):
        clip = json.loads(source.read_bytes())
        if not isinstance(clip, dict) or "skeletons" not in clip:
            raise InputError(f"{source}: a JSON clip needs the key 'skeletons', with [frames, joints, 3] values")
        return skeleton_recording(str(source), np.array(clip["skeletons"], np.float64))


def provenance(name: str) -> tuple[str, str] | None:
    """The subject and the recording of a clip whose name starts as this benchmark's do. Three cameras saw each."""
    match = re.match(r"(a[0-9]{2}_s([0-9]{2})_e[0-9]{2})_v0", name.lower())
    return (str(int(match[2])), match[1]) if match else None


def _read(source: Source, _modalities: Collection[str]) -> RawClip:
    return RawClip(read_skeleton(source))


def catalogue(origin: object, sources: list[Source], split: str | None) -> Catalogue:
    sides, rule = _SPLITS[choose_split(origin, split, _SPLITS)]
    clips = {source.stem.lower(): (match, source) for match, source in matching(reversed(sources), PATTERN)}
    entries = []
    for name, (match, source) in sorted(clips.items()):
        subject, recording = provenance(name) or (None, None)
        read, side = functools.partial(_read, source), sides[int(match[2]) - 1]
        entries.append(Entry(name, _ACTIONS[match[1]], ("skeleton",), read, subject, recording, side))
    counts = None if "val" in sides else (1020, 464)
    return Catalogue("nw-ucla", entries, _ACTIONS.values(), rule, ClipFormat(KINECT20), expected_counts=counts)
