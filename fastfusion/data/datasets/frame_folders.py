"""Class folders in which a clip is a folder of per-frame files, and one such folder alone.

The same files could be clips of one frame each, or short sensor recordings. Their place and their values decide, and
the outcome is always stated.
"""

import contextlib
import dataclasses
import functools
import itertools
import posixpath
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from fastfusion.data.core.catalogue import Catalogue, Entry, choose_split
from fastfusion.data.core.recording import Recording
from fastfusion.data.core.sources import Source
from fastfusion.data.datasets import folders
from fastfusion.data.datasets.kind import DatasetKind, Place
from fastfusion.data.datasets.sides import side_named
from fastfusion.data.formats.frame_files import FrameFiles
from fastfusion.errors import InputError
from fastfusion.files import counted
from fastfusion.layouts import BUILT_IN

_FROM_A_VIDEO = re.compile(r".*_[0-9]{12}_keypoints")  # as OpenPose numbers its frames, and not its stills
_LARGEST_STEP = 0.3  # from one frame to the next, in body sizes
_SAMPLE = 7


@dataclass(frozen=True)
class _Folder:
    """`path` is within the dataset. `certain` is whether its files can be nothing but single poses."""

    path: str
    clips: list[FrameFiles]
    certain: bool


def _candidates(place: Place) -> list[_Folder]:
    by_folder = defaultdict(list)
    for path, source in place.tree.items():
        by_folder[posixpath.dirname(path)].append(source)
    found = []
    for path, sources in by_folder.items():
        if len(sources) > 1 and (clips := place.reader.frame_files(sources)):
            outer, name = posixpath.split(path)
            # Ultralytics adds a folder of its own.
            found.append(_Folder(outer if name == "labels" else path, list(clips), all(clips.values())))
    return found


def _glimpses(place: Place, found: list[_Folder]) -> list[Recording]:
    """A few successive files from each of a few folders, read as frames."""
    glimpses = []
    for folder in found[:: len(found) // _SAMPLE + 1]:
        clip = max(folder.clips, key=lambda clip: len(clip.files))
        files = list(clip.files.values())[max(len(clip.files) // 2 - _SAMPLE, 0) :][:_SAMPLE]
        with contextlib.suppress(InputError):
            glimpses.append(place.reader.skeleton(dataclasses.replace(clip, files=dict(enumerate(files)))))
    return glimpses


def _follow_on(glimpses: list[Recording]) -> bool:
    """Whether most poses lie close to one in the file before."""
    steps: list[float] = []
    for recording in glimpses:
        frames = [poses[np.isfinite(poses).all((1, 2))] for poses in recording.values[..., :2].swapaxes(0, 1)]
        for before, poses in itertools.pairwise(frames):
            if len(before) and len(poses) and (size := poses[0].std(0, dtype=np.float64).max()):
                steps.append(np.median(np.abs(before - poses[0]).max(-1), axis=1).min() / size)
    return bool(steps) and statistics.median(steps) < _LARGEST_STEP


def _is_class_folder(path: str) -> bool:
    return "/" not in path or bool(side_named(path.split("/")[-2]))


def _settled(place: Place, found: list[_Folder]) -> list[_Folder]:
    """Those that hold frames. Raises InputError where that cannot be told."""
    wrapper = posixpath.commonpath([folder.path for folder in found])
    nested = {folder.path for folder in found if not _is_class_folder(folder.path.removeprefix(wrapper + "/"))}
    certain, arrays = [f for f in found if f.certain], [f for f in found if not f.certain]
    doubtful = []

    joint_counts = {layout.joints for layout in filter(None, (place.reader.layout, *BUILT_IN.values()))}
    if not (glimpses := [g for g in _glimpses(place, arrays) if g.values.shape[2] in joint_counts]):
        arrays = []
    elif _follow_on(glimpses):
        doubtful += [folder for folder in arrays if folder.path not in nested and len(found) > 1]
    else:
        doubtful, arrays = [folder for folder in arrays if folder.path in nested], []

    if shared := [folder for folder in certain if len(folder.clips) > 1]:
        from_videos = all(_FROM_A_VIDEO.fullmatch(min(c.files.items())[1].stem) for f in shared for c in f.clips)
        doubtful += [] if from_videos or _follow_on(_glimpses(place, shared)) else shared
    elif len(found) > 1:
        doubtful += [folder for folder in certain if folder.path not in nested]

    if doubtful:
        raise InputError(
            f"{doubtful[0].clips[0]}: these files could be the frames of one clip, or a clip each. "
            "Set data.frame_files to true if they are frames, and to false if they are clips"
        )
    return certain + arrays


def _find(place: Place) -> dict[str, FrameFiles]:
    """The clips, each under the path that it would have as one file."""
    found = [] if place.options.frame_files is False else _candidates(place)
    if found and not place.options.frame_files:
        found = _settled(place, found)
    # Where folders hold several clips, or are classes, it is the files' names that name the clips.
    shared = {folder.path.count("/") for folder in found if len(folder.clips) > 1 or _is_class_folder(folder.path)}
    clips: dict[str, FrameFiles] = {}
    for folder in found:
        for clip in folder.clips:
            name = re.sub(r"[-_ ]*\*(_keypoints)?", "", clip.stem) or "frames"
            path = posixpath.join(folder.path, name) if folder.path.count("/") in shared else folder.path
            if (other := clips.setdefault(path + clip.suffix, clip)) is not clip:
                raise InputError(f"{other} and {clip}: a clip can have only one set of frames")
    return clips


def _catalogue(place: Place, clips: dict[str, FrameFiles]) -> Catalogue:
    frames = {source for clip in clips.values() for source in clip.files.values()}
    others: dict[str, Source] = {path: source for path, source in place.tree.items() if source not in frames}
    first = next(iter(clips.values()))
    if clash := next((path for path in clips if path in others), None):
        raise InputError(f"{others[clash]} and {clips[clash]}: a clip can have only one skeleton file")
    elsewhere = [s for path, s in others.items() if "/" in path and s.folder != first.folder]
    if len(clips) == 1 and not any(source.suffix in place.reader.suffixes for source in elsewhere):
        choose_split(place.path, place.split)
        read = functools.partial(place.reader.clip, {"skeleton": [first]})
        catalogue = Catalogue("clips", [Entry(first.folder_name, "unlabelled", ("skeleton",), read)])
    else:
        joined = dataclasses.replace(place, clip_files=dict(sorted((others | clips).items())))
        if not (paths := folders.KIND.find(joined)):
            raise InputError(f"{place.path}: holds the frames of {len(clips):,} clips, but in no class folders")
        catalogue = folders.KIND.catalogue(joined, paths)
    catalogue.notes.append(
        f"{counted(len(frames), 'file')} are read as the frames of {counted(len(clips), 'clip')}, such as {first}. "
        "If each file is a clip, set data.frame_files to false."
    )
    return catalogue


KIND = DatasetKind(folders.KIND.name, _find, _catalogue)
