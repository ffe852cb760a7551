"""NTU RGB+D 60 and 120 (Shahroudy et al., CVPR 2016; Liu et al., TPAMI 2020), from its `.skeleton` text files."""

import functools
import re
from collections.abc import Collection
from pathlib import Path

from fastfusion.data import _native
from fastfusion.data.core.catalogue import Catalogue, Entry, choose_split, matching
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.limits import MAX_FRAMES
from fastfusion.data.core.recording import RawClip, Recording
from fastfusion.data.core.sources import Source, Video, blaming
from fastfusion.errors import InputError
from fastfusion.layouts import NTU25

NAME = re.compile(r"S([0-9]{3})C([0-9]{3})P([0-9]{3})R[0-9]{3}A[0-9]{3}", re.IGNORECASE)
PATTERN = re.compile(NAME.pattern + r"(\.skeleton|_rgb\.avi|_rgb\.mp4)", re.IGNORECASE)
FORMAT = ClipFormat(NTU25, persons=2)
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


def read_skeleton(source: Source) -> Recording:
    """The one or two actors of a file."""
    with blaming(source, ValueError):
        return Recording(str(source), _native.parse_ntu(source.read_bytes(), MAX_FRAMES), "xyz")


def provenance(name: str) -> tuple[str, str] | None:
    """The subject and the recording of a clip whose name starts as this benchmark's do. Three cameras saw each."""
    return (str(int(name[9:12])), (name[:4] + name[8:20]).upper()) if NAME.match(name) else None


def lists_beside(path: Path) -> list[Path]:
    """The authors' lists of unusable clips, in the folder that holds the data."""
    return sorted(file for file in path.parent.glob("*.[tT][xX][tT]") if _MISSING_LIST.fullmatch(file.name))


def _read(skeleton: Source | None, video: Source | None, modalities: Collection[str]) -> RawClip:
    return RawClip(
        skeleton=read_skeleton(skeleton) if skeleton and "skeleton" in modalities else None,
        rgb=Video(video) if video and "rgb" in modalities else None,
    )


def benchmark_named(origin: object, split: str | None, has_120: bool) -> str:
    short = {"xsub": "ntu120-xsub" if has_120 else "ntu60-xsub", "xview": "ntu60-xview", "xset": "ntu120-xset"}
    chosen = choose_split(origin, split, [*short, *_COUNTS])
    return short.get(chosen, chosen)


def catalogue(origin: Path, sources: list[Source], split: str | None) -> Catalogue:
    skeletons: dict[str, Source] = {}
    videos: dict[str, Source] = {}
    for source in sources:
        if match := PATTERN.fullmatch(source.name):
            (skeletons if match[4].lower() == ".skeleton" else videos).setdefault(match[0][:20].upper(), source)
    names = sorted(skeletons.keys() | videos.keys())
    benchmark = benchmark_named(origin, split, has_120=int(names[-1][1:4]) > LAST_SETUP_OF_60)
    halves = {int(name[1:4]) > LAST_SETUP_OF_60 for name in names}
    size, protocol = benchmark.removeprefix("ntu").split("-")

    lists = [source for _, source in matching(sources, _MISSING_LIST)] + list(map(Source, lists_beside(origin)))
    unusable = {match[0] for source in lists for match in NAME.finditer(source.read_bytes().decode("latin-1"))}
    entries = []
    for name in names:
        setup, camera, performer = int(name[1:4]), int(name[5:8]), int(name[9:12])
        if name in unusable or (size == "60" and setup > LAST_SETUP_OF_60):
            continue
        trains = {"xsub": performer in _TRAINING_PERFORMERS, "xview": camera != 1, "xset": setup % 2 == 0}[protocol]
        subject, recording = provenance(name) or (None, None)
        skeleton, video = skeletons.get(name), videos.get(name)
        entries.append(
            Entry(
                name,
                name[16:],
                ("skeleton",) * bool(skeleton) + ("rgb",) * bool(video),
                functools.partial(_read, skeleton, video),
                subject,
                recording,
                split="train" if trains else "test",
            )
        )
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
