"""`load`: from a path to a dataset.

The cache answers if it can. Otherwise `list_clips` (datasets/) finds the kind of dataset and lists its clips, and
`assemble` reads each (formats/), cleans it (cleaning/) and stores it. Last, a test split is held out if none is given.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastfusion.data.core.catalogue import Catalogue
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.options import LoadOptions
from fastfusion.data.core.sources import close_archives, files_under
from fastfusion.data.datasets.detect import known_kinds, list_clips
from fastfusion.data.datasets.kind import Place
from fastfusion.data.formats.registry import FileReader
from fastfusion.data.loading.assembly import Progress, assemble
from fastfusion.data.loading.cache import Cache, Stamps, cache_folder, stamps_of
from fastfusion.data.loading.dataset import Dataset
from fastfusion.files import blaming

_NOT_IN_CACHE_KEY = ("test_share", "split_seed", "cache", "layout")  # the layout counts by its contents


def load(
    path: str | os.PathLike[str],
    options: LoadOptions | None = None,
    *,
    format: ClipFormat | None = None,
    progress: Progress | None = None,
    **more: Any,
) -> Dataset:
    """Reads a dataset, whose kind is recognised from its contents.

    Args:
        path: a folder, an archive, a manifest CSV, a CTR-GCN .npz or a pyskl .pkl.
        options: or give the fields of `LoadOptions` as keywords.
        format: that of a trained model, to which the clips must conform. By default it comes from the data.
        progress: called with the clips read so far and their total, unless the cache has them.

    Raises:
        InputError: naming every damaged file, or whatever else is wrong.
    """
    options = dataclasses.replace(options or LoadOptions(), **more)
    path = Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 - links stay as the user sees them
    with blaming(path, ValueError):
        path.stat()
    layout = options.resolved_layout()
    files, kinds = files_under(path, skip=cache_folder()), known_kinds()

    def build(folder: Path | None) -> tuple[Dataset, Stamps]:
        with open_catalogue(path, files, options, format) as catalogue:
            dependencies = stamps_of(catalogue.dependencies)
            return assemble(path, catalogue, options, format, folder, progress), dependencies

    dataset = None
    if options.cache:
        cache = Cache(path, [*files, *(str(file) for kind in kinds for file in kind.side_files(path))])
        fields = [field.name for field in dataclasses.fields(LoadOptions) if field.name not in _NOT_IN_CACHE_KEY]
        settings = [[getattr(options, name) for name in fields], layout and layout.to_dict()]
        # Evaluating a run on the data that it trained on needs no second copy.
        dataset = cache.find([settings, None]) if format else None
        if dataset is None or dataset.format != format:
            dataset = cache.get([settings, format and format.to_dict()], build)
    if dataset is None:
        dataset, _ = build(None)
    return dataset.with_test_split(options.test_share, options.split_seed)


@contextlib.contextmanager
def open_catalogue(
    path: Path, files: list[str], options: LoadOptions, format: ClipFormat | None
) -> Iterator[Catalogue]:
    """The clips at `path`, which consists of `files`. They can be read until the context ends."""
    with contextlib.ExitStack() as open_files:
        open_files.callback(close_archives)
        reader = FileReader.of(format or options)
        yield list_clips(Place(path, files, options.split, reader, known_kinds(), open_files, options))
