"""UTD-MHAD (Chen, Jafari and Kehtarnavaz, ICIP 2015): skeletons, inertial data and the places of its videos."""

import dataclasses
import functools
import re
from collections import Counter, defaultdict

from fastfusion.data.core.catalogue import Catalogue, Entry, choose_split
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.sources import Source
from fastfusion.data.datasets.benchmarks.benchmark import Benchmark
from fastfusion.data.datasets.kind import DatasetKind, Place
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
_SENSORS = ("acc x", "acc y", "acc z", "gyro x", "gyro y", "gyro z")
_UNITS = ("g",) * 3 + ("deg/s",) * 3


def provenance(name: str) -> tuple[str, str] | None:
    """The subject and the recording of a clip whose name starts as this benchmark's do."""
    match = re.match(r"a[0-9]+_s([0-9]+)_t[0-9]+", name.lower())
    return (match[1], match[0]) if match else None


def _list_clips(place: Place, sources: list[Source]) -> Catalogue:
    sides, rule = _SPLITS[choose_split(place.path, place.split, _SPLITS)]
    found = [(source, _MODALITIES[source.stem.lower().rpartition("_")[2]]) for source in sources]
    # Where a clip exists twice, as in an archive and its unpacked folder, the fuller collection supplies it.
    sizes = Counter((source.folder, modality) for source, modality in found)
    clips: dict[tuple[int, ...], dict[str, list[Source]]] = defaultdict(dict)
    for source, modality in sorted(found, key=lambda item: -sizes[item[0].folder, item[1]]):
        clips[tuple(map(int, re.findall("[0-9]+", source.stem)))].setdefault(modality, [source])
    entries = []
    for (action, subject, trial), files in sorted(clips.items()):
        name, read = f"a{action}_s{subject}_t{trial}", functools.partial(place.reader.clip, files)
        entries.append(Entry(name, CLASSES[action - 1], files.keys(), read, str(subject), split=sides[subject - 1]))
    sensors = any("inertial" in files for files in clips.values())
    form = ClipFormat(KINECT20, frame_rate=30, inertial_clock=True)
    form = dataclasses.replace(form, inertial_channels=6, sensors=_SENSORS, sensor_units=_UNITS) if sensors else form
    return Catalogue("utd-mhad", entries, CLASSES, rule, form)


_BENCHMARK = Benchmark(PATTERN, "skeleton|inertial|rgb|video|sample", _list_clips, provenance)
KIND = DatasetKind("UTD-MHAD", _BENCHMARK.find, _BENCHMARK.catalogue, provenance)
