"""NTU RGB+D 60 and 120 (Shahroudy et al., CVPR 2016; Liu et al., TPAMI 2020), from its `.skeleton` text files."""

import functools
import re
from collections import defaultdict
from pathlib import Path

from fastfusion.data.core.catalogue import Catalogue, Entry, choose_split
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.sources import Source
from fastfusion.data.datasets.benchmarks.benchmark import Benchmark
from fastfusion.data.datasets.kind import DatasetKind, Place
from fastfusion.errors import InputError
from fastfusion.layouts import NTU25

NAME = re.compile(r"S([0-9]{3})C([0-9]{3})P([0-9]{3})R[0-9]{3}A[0-9]{3}", re.IGNORECASE)
PATTERN = re.compile(NAME.pattern + r"(\.skeleton|_rgb\.avi|_rgb\.mp4)", re.IGNORECASE)
FORMAT = ClipFormat(NTU25, persons=2, frame_rate=30)
LAST_SETUP_OF_60 = 17

_MISSING_LIST = re.compile(r".*missing_skeletons.*\.txt", re.IGNORECASE)
# fmt: off
_TRAINING_PERFORMERS = frozenset({
    1, 2, 4, 5, 8, 9, *range(13, 20), 25, 27, 28, 31, 34, 35, 38,
    45, 46, 47, 49, 50, *range(52, 60), 70, 74, 78, *range(80, 87), 89, *range(91, 96), 97, 98, 100, 103,
})
# fmt: on
_COUNTS = {
    "ntu60-xsub": (40_091, 16_487),
    "ntu60-xview": (37_646, 18_932),
    "ntu120-xsub": (63_026, 50_919),
    "ntu120-xset": (54_468, 59_477),
}
_RULES = {
    "xsub": "cross-subject: the authors' list of performers trains, and the others test",
    "xview": "cross-view: cameras 2 and 3 train, and camera 1 tests",
    "xset": "cross-setup: even setups train, and odd ones test",
}


def provenance(name: str) -> tuple[str, str] | None:
    """The subject and the recording of a clip whose name starts as this benchmark's do. Three cameras saw each."""
    return (str(int(name[9:12])), (name[:4] + name[8:20]).upper()) if NAME.match(name) else None


def _lists_beside(path: Path) -> list[Path]:
    """The authors' lists of unusable clips, in the folder that holds the data."""
    return sorted(file for file in path.parent.glob("*.[tT][xX][tT]") if _MISSING_LIST.fullmatch(file.name))


def benchmark_named(origin: object, split: str | None, has_120: bool) -> str:
    short = {"xsub": "ntu120-xsub" if has_120 else "ntu60-xsub", "xview": "ntu60-xview", "xset": "ntu120-xset"}
    chosen = choose_split(origin, split, [*short, *_COUNTS])
    return short.get(chosen, chosen)


def _list_clips(place: Place, sources: list[Source]) -> Catalogue:
    origin, clips = place.path, defaultdict[str, dict[str, tuple[Source]]](dict)
    for source in sources:
        clips[source.name[:20].upper()].setdefault("skeleton" if source.suffix == ".skeleton" else "rgb", (source,))
    names = sorted(clips)
    benchmark = benchmark_named(origin, place.split, has_120=int(names[-1][1:4]) > LAST_SETUP_OF_60)
    halves = {int(name[1:4]) > LAST_SETUP_OF_60 for name in names}
    size, protocol = benchmark.removeprefix("ntu").split("-")

    lists = [source for source in place.sources if _MISSING_LIST.fullmatch(source.name)]
    lists += map(Source, _lists_beside(origin))
    unusable = {match[0] for source in lists for match in NAME.finditer(source.read_bytes().decode("latin-1"))}
    entries = []
    for name in names:
        setup, camera, performer = int(name[1:4]), int(name[5:8]), int(name[9:12])
        if name in unusable or (size == "60" and setup > LAST_SETUP_OF_60):
            continue
        trains = {"xsub": performer in _TRAINING_PERFORMERS, "xview": camera != 1, "xset": setup % 2 == 0}[protocol]
        subject, recording = provenance(name) or (None, None)
        read, side = functools.partial(place.reader.clip, clips[name]), "train" if trains else "test"
        entries.append(Entry(name, name[16:], clips[name].keys(), read, subject, recording, side))
    if not entries:
        raise InputError(f"{origin}: has no clips of {benchmark}; NTU RGB+D 60 is setups 1 to {LAST_SETUP_OF_60}")
    if lists:
        note = f"{len(unusable.intersection(names)):,} clips in the authors' lists of missing skeletons were left out."
    else:
        note = "The authors' lists of missing skeletons are not beside the data, so counts differ from the benchmark's."
    return Catalogue(
        "ntu",
        entries,
        split_rule=f"NTU RGB+D {size}, {_RULES[protocol]}.",
        format=FORMAT,
        skips_empty=True,
        parallel=True,
        expected_counts=_COUNTS[benchmark],
        notes=[note]
        + ["NTU RGB+D 120 needs both zip files, and only one is here."] * (size == "120" and len(halves) < 2),
    )


_BENCHMARK = Benchmark(PATTERN, "ntu|skeleton|rgb|video|sample", _list_clips, provenance)
KIND = DatasetKind("NTU RGB+D", _BENCHMARK.find, _BENCHMARK.catalogue, provenance, _lists_beside)
