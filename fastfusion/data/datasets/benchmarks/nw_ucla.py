"""Northwestern-UCLA (Wang et al., CVPR 2014), in the JSON form that skeleton papers use."""

import functools
import re

from fastfusion.data.core.catalogue import Catalogue, Entry, choose_split
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.sources import Source
from fastfusion.data.datasets.benchmarks.benchmark import Benchmark
from fastfusion.data.datasets.kind import DatasetKind, Place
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


def provenance(name: str) -> tuple[str, str] | None:
    """The subject and the recording of a clip whose name starts as this benchmark's do. Three cameras saw each."""
    match = re.match(r"(a[0-9]{2}_s([0-9]{2})_e[0-9]{2})_v0", name.lower())
    return (str(int(match[2])), match[1]) if match else None


def _list_clips(place: Place, sources: list[Source]) -> Catalogue:
    sides, rule = _SPLITS[choose_split(place.path, place.split, _SPLITS)]
    entries = []
    for name, source in sorted({source.stem.lower(): source for source in reversed(sources)}.items()):
        subject, recording = provenance(name) or (None, None)
        read, side = functools.partial(place.reader.clip, {"skeleton": [source]}), sides[int(name[-1]) - 1]
        entries.append(Entry(name, _ACTIONS[name[1:3]], ("skeleton",), read, subject, recording, side))
    counts = None if "val" in sides else (1020, 464)
    return Catalogue("nw-ucla", entries, _ACTIONS.values(), rule, ClipFormat(KINECT20), expected_counts=counts)


_BENCHMARK = Benchmark(PATTERN, "sqe|skeleton|sample", _list_clips, provenance)
KIND = DatasetKind("NW-UCLA", _BENCHMARK.find, _BENCHMARK.catalogue, provenance)
