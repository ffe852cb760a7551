"""CTR-GCN's .npz files, streamed a clip at a time so that the padded arrays are never in memory."""

import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import IO

import numpy as np

from fastfusion.data.core.catalogue import Catalogue, DamagedDatasetError, Entry
from fastfusion.data.core.limits import check_shape
from fastfusion.data.core.recording import RawClip, skeleton_recording
from fastfusion.data.core.sources import Source, members
from fastfusion.data.datasets.benchmarks import ntu
from fastfusion.data.datasets.kind import DatasetKind, Place
from fastfusion.data.formats import npy
from fastfusion.errors import InputError

_FRAME_SHAPE = (2, 25, 3)
_PROTOCOLS = {"xsub": "cs|csub|xsub", "xview": "cv|cview|xview", "xset": "cset|xset"}


def has_ntu_rows(source: Source) -> bool:
    """Whether an array's frames are as wide as CTR-GCN's. Other .npz files use the same names."""
    with source.open() as file:
        return npy.read_header(source, file).shape[2:] == (150,)


def _labels(source: Source) -> np.ndarray:
    labels = npy.read_labels(source)
    if labels.dtype.kind != "i" or (labels < 0).any():
        raise InputError(f"{source}: labels must be one-hot rows, or class numbers")
    return labels


def _read(name: str, file: IO[bytes], clip: npy.Header, offset: int, _modalities: Collection[str]) -> RawClip:
    try:
        if file.tell() != offset:
            raise RuntimeError("the clips of an .npz file must be read in order")
        frames = npy.read_values(name, file, clip)
    except InputError as error:
        # A checksum fails only at the end of the stream, and casts doubt on every clip before it.
        raise DamagedDatasetError(str(error)) from error
    length = int(np.flatnonzero(frames.any(1)).max(initial=-1)) + 1
    return RawClip(skeleton_recording(name, frames[:length].reshape(length, *_FRAME_SHAPE).swapaxes(0, 1), "xyz"))


def _check_split(path: Path, split: str) -> None:
    """The file holds one split, which only its name identifies."""
    size, protocol = ntu.benchmark_named(path, split, has_120="120" in path.stem).removeprefix("ntu").split("-")
    named = [
        name for name, pattern in _PROTOCOLS.items() if re.search(rf"(?<![a-z])({pattern})(?![a-z])", path.stem.lower())
    ]
    sizes = re.findall(r"ntu[-_]?(60|120)", path.stem.lower())
    if (named and protocol not in named) or (sizes and size not in sizes):
        raise InputError(f"{path}: its name says that it holds another split than {split}")


def _catalogue(place: Place, packed: Source) -> Catalogue:
    path = packed.path
    if place.split is not None:
        _check_split(path, place.split)
    arrays = {source.stem: source for source in members([path])}
    if lacking := [name for name in ("x_train", "y_train", "x_test", "y_test") if name not in arrays]:
        raise InputError(f"{path}: has no {', '.join(lacking)}, so it is not a CTR-GCN file")
    entries = []
    for side in ("train", "test"):
        source, labels = arrays[f"x_{side}"], _labels(arrays[f"y_{side}"])
        file = place.open_files.enter_context(source.open())
        header = npy.read_header(source, file)
        if len(header.shape) != 3 or header.shape[::2] != (len(labels), 150) or header.fortran_order:
            raise InputError(
                f"{source}: must be [{len(labels)} clips, frames, 150] in C order, not {list(header.shape)}"
            )
        check_shape(source, (2, header.shape[1], 25, 3))
        clip, start = npy.Header(header.shape[1:], False, header.dtype), file.tell()
        for row, label in enumerate(labels.tolist()):
            read = functools.partial(_read, f"{source}[{row}]", file, clip, start + row * clip.nbytes)
            entries.append(Entry(f"{side}_{row}", f"A{label + 1:03}", ("skeleton",), read, split=side))
    rule = f"{path.name} holds one split, x_train and x_test, and that is used."
    return Catalogue("npz", entries, split_rule=rule, format=ntu.FORMAT, skips_empty=True)


KIND = DatasetKind("a CTR-GCN .npz", lambda place: place.packed_file(".npz"), _catalogue)
