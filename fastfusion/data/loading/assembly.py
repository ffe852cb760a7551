"""Reading a catalogue's clips into stores, a few at a time."""

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastfusion.data.cleaning.guess_format import settle_format
from fastfusion.data.cleaning.inertial import inertial_steps
from fastfusion.data.cleaning.odd_orders import odd_orders
from fastfusion.data.cleaning.skeleton import skeleton_steps
from fastfusion.data.cleaning.steps import clean
from fastfusion.data.core.catalogue import Catalogue, DamagedDatasetError, Entry, natural_order
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.options import MODALITIES, LoadOptions
from fastfusion.data.core.recording import NoBodyError, RawClip, Recording
from fastfusion.data.core.sources import Video
from fastfusion.data.core.store import StoreWriter
from fastfusion.data.formats.durations import check_durations
from fastfusion.data.landmarks import MARK, outline_of
from fastfusion.data.loading import notes as wording
from fastfusion.data.loading.dataset import Clips, Dataset
from fastfusion.data.loading.provenance import provenance_of, with_stated_subjects
from fastfusion.data.splits import digests_of
from fastfusion.errors import InputError

Progress = Callable[[int, int], None]

_CLIPS_IN_FLIGHT = 512


@dataclass
class _Cleaned:
    skeleton: np.ndarray | None
    inertial: np.ndarray | None
    video: Video | None
    digests: tuple[int, int, int]
    outlines: list[np.ndarray]
    anomalies: Counter[str]
    subject: str


class ClipsBuilder:
    """Collects cleaned clips, in memory or in files under `folder`."""

    def __init__(self, clip_format: ClipFormat, folder: Path | None = None) -> None:
        self.format = clip_format
        self.anomalies: Counter[str] = Counter()
        self._outline_of = functools.lru_cache(maxsize=2)(outline_of)  # a recording's spans come together
        self._skeleton_steps, self._inertial_steps = skeleton_steps(clip_format), inertial_steps(clip_format)
        self._names: list[str] = []
        self._videos: list[Video | None] = []
        layout, sensors = clip_format.layout, clip_format.inertial_channels
        self._skeleton = layout and StoreWriter(
            folder and folder / "skeleton", (layout.joints, len(clip_format.channels))
        )
        self._inertial = StoreWriter(folder and folder / "inertial", (1, sensors)) if sensors else None

    def clean(self, raw: RawClip) -> _Cleaned:
        """Safe to call from several threads."""
        check_durations(raw)
        anomalies: Counter[str] = Counter()
        skeleton = clean(raw.skeleton, self._skeleton_steps, anomalies) if raw.skeleton else None
        inertial = clean(raw.inertial, self._inertial_steps, anomalies) if raw.inertial else None
        parts = [part for part in (raw.skeleton, raw.inertial) if part and (part.whole or part.times is not None)]
        wholes: list[Recording | Video] = [part.whole or part for part in parts]
        if not wholes and raw.rgb and raw.rgb != Video(raw.rgb.source):
            wholes.append(raw.rgb)
        subject = next((part.subject for part in (raw.skeleton, raw.inertial) if part and part.subject), "")
        outlines = list(map(self._outline_of, wholes))
        return _Cleaned(skeleton, inertial, raw.rgb, digests_of(raw), outlines, anomalies, subject)

    def append(self, name: str, clip: _Cleaned) -> None:
        self._names.append(name)
        self.anomalies.update(clip.anomalies)
        self._videos.append(clip.video)
        for writer, values in ((self._skeleton, clip.skeleton), (self._inertial, clip.inertial)):
            if writer:
                writer.append(values)

    def finish(self, *, trim_persons: bool) -> Clips:
        skeleton, inertial = (writer.finish() if writer else None for writer in (self._skeleton, self._inertial))
        if trim_persons and skeleton is not None:
            self.format = dataclasses.replace(self.format, persons=int(skeleton.bodies.max(initial=1)))
        videos, counts = self._videos if any(self._videos) else None, dict(+self.anomalies)
        notes = wording.anomalies(counts)
        return Clips(self._names, self.format, skeleton, inertial, videos, anomalies=counts, notes=notes)


def assemble(
    origin: object,
    catalogue: Catalogue,
    options: LoadOptions,
    clip_format: ClipFormat | None = None,
    folder: Path | None = None,
    progress: Progress | None = None,
) -> Dataset:
    """Reads every clip. Clips that the catalogue gives no split are all put in "train"."""
    modalities = _modalities(origin, catalogue, options, clip_format)
    enough: Callable[[Iterator[bool]], bool] = all if options.complete_only else any
    entries = [entry for entry in catalogue.entries if enough(name in entry.modalities for name in modalities)]
    builder = ClipsBuilder(clip_format or settle_format(origin, catalogue, modalities, options), folder)
    builder.anomalies["incomplete_clips"] = len(catalogue.entries) - len(entries)

    def read(entry: Entry) -> _Cleaned | InputError:
        try:
            return builder.clean(entry.read([name for name in modalities if name in entry.modalities]))
        except DamagedDatasetError:
            raise
        except InputError as error:
            return type(error)(str(error))  # without its traceback, which holds the file's contents

    kept, digests, stated, outlines, damaged = list[Entry](), [], [], [], {}
    for done, (entry, clip) in enumerate(zip(entries, _map(read, entries, catalogue.parallel), strict=True), 1):
        if progress:
            progress(done, len(entries))
        if isinstance(clip, NoBodyError) and catalogue.skips_empty:
            builder.anomalies["clips_without_a_body"] += 1
        elif isinstance(clip, InputError):
            damaged[str(clip)] = True
        else:
            builder.append(entry.name, clip)
            outlines += [(len(kept), mark["radius"], mark["point"]) for marks in clip.outlines for mark in marks]
            kept.append(entry)
            digests.append(clip.digests)
            stated.append(clip.subject)
    builder.anomalies["damaged_files"] = len(damaged)
    clips = builder.finish(trim_persons=not (clip_format or catalogue.format or options.persons))
    if clips.skeleton and not (clip_format or catalogue.format):
        odd = {kept[n].name: f"{kept[n].name}: {why}" for n, why in odd_orders(clips.skeleton, clips.format).items()}
        if odd and options.skip_damaged:
            again = [entry.refused(odd[entry.name]) if entry.name in odd else entry for entry in catalogue.entries]
            return assemble(origin, dataclasses.replace(catalogue, entries=again), options, None, folder, progress)
        damaged |= dict.fromkeys(odd.values(), True)
    if damaged and not (options.skip_damaged and kept):
        raise InputError(wording.refusal(damaged, others_are_readable=bool(kept)))
    if not kept:
        raise InputError(f"{origin}: no clip is usable. {' '.join(clips.notes)}")

    provenance = provenance_of(
        with_stated_subjects(kept, stated), options.split_by, is_benchmark=catalogue.format is not None
    )
    dataset = Dataset(
        **vars(clips),
        **_labels_and_splits(catalogue, kept),
        origin=str(origin),
        kind=catalogue.kind,
        subjects=np.array(provenance.subjects) if provenance.subjects else None,
        suspicion=provenance.suspicion,
        split_by=options.split_by,
        recordings=np.array(provenance.recordings),
        hashes=np.array(digests, np.uint64),
        outlines=np.array(outlines, MARK),
    )
    notes = [
        *catalogue.notes,
        *provenance.notes,
        *clips.notes,
        *(f"Skipped {damage}" for damage in wording.by_cause(damaged)),
    ]
    notes += [f"{n:,} of {len(kept):,} clips lack {name}." for name in modalities if (n := (~clips.has(name)).sum())]
    notes += wording.split(dataset, catalogue.expected_counts)
    inferred = [] if clip_format or catalogue.format else wording.inferred(clips.format)
    return dataclasses.replace(dataset, notes=inferred + notes)


def _modalities(
    origin: object, catalogue: Catalogue, options: LoadOptions, clip_format: ClipFormat | None
) -> Collection[str]:
    held = [name for name in MODALITIES if any(name in entry.modalities for entry in catalogue.entries)]
    wanted: list[str] = [name for name in options.modalities or held if name in held or options.complete_only]
    if clip_format is not None:
        served = {"skeleton": clip_format.layout, "inertial": clip_format.inertial_channels, "rgb": True}
        wanted = [name for name in wanted if served[name]]
    if not wanted or not set(wanted) <= set(held):
        lacking = " or ".join(name for name in options.modalities or MODALITIES if name not in held)
        raise InputError(f"{origin}: has no {lacking} clips" + (f", only {' and '.join(held)}" if held else ""))
    return wanted


def _map(
    read: Callable[[Entry], _Cleaned | InputError], entries: list[Entry], parallel: bool
) -> Iterator[_Cleaned | InputError]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if not parallel or cores == 1:
        yield from map(read, entries)
        return
    with ThreadPoolExecutor(cores) as pool:
        for start in range(0, len(entries), _CLIPS_IN_FLIGHT):
            yield from pool.map(read, entries[start : start + _CLIPS_IN_FLIGHT])


def _labels_and_splits(catalogue: Catalogue, entries: list[Entry]) -> dict[str, Any]:
    used = {entry.label for entry in entries}
    classes = tuple(name for name in catalogue.classes or sorted(used, key=natural_order) if name in used)
    numbers = {name: number for number, name in enumerate(classes)}
    sides = np.array([entry.split or "train" for entry in entries])
    splits = {side: np.flatnonzero(sides == side) for side in ("train", "val", "test")}
    if "val" not in sides:
        del splits["val"]
    return {
        "classes": classes,
        "labels": np.array([numbers[entry.label] for entry in entries], np.int64),
        "splits": splits,
        "split_given": bool(len(splits["test"])),
        "split_rule": catalogue.split_rule or "",
    }
