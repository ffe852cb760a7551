"""The table of the kinds of dataset, and finding which of them a path holds."""

from fastfusion import plugins
from fastfusion.data.core.catalogue import Catalogue
from fastfusion.data.datasets import folders, frame_folders, labelled_rows, manifest
from fastfusion.data.datasets.benchmarks import ctr_gcn, ntu, nw_ucla, pyskl, utd_mhad
from fastfusion.data.datasets.kind import DatasetKind, Place
from fastfusion.data.datasets.stacks import arrays, uea
from fastfusion.data.formats import tables
from fastfusion.data.formats.registry import CONVERSIONS
from fastfusion.errors import InputError

ENTRY_POINTS = "fastfusion.datasets"

# The rows are tried in order, after the plug-ins. A path that holds two kinds of one row is refused.
KINDS = (
    (manifest.KIND,),
    (utd_mhad.KIND, nw_ucla.KIND, ntu.KIND),
    (arrays.KIND, uea.KIND),
    (ctr_gcn.KIND, pyskl.KIND),
    (manifest.IN_ARCHIVE,),
    (frame_folders.KIND,),
    (labelled_rows.KIND,),
    (folders.KIND, folders.LONE_CLIP),
)


def known_kinds() -> list[DatasetKind]:
    return plugins.load_all(ENTRY_POINTS, DatasetKind) + [kind for row in KINDS for kind in row]


def list_clips(place: Place) -> Catalogue:
    for row in (plugins.load_all(ENTRY_POINTS, DatasetKind), *KINDS):
        found = {kind: finding for kind in row if (finding := kind.find(place))}
        if chosen := place.only("datasets", list(found)):
            return chosen.catalogue(place, found[chosen])
    for source in [place.file] if place.file else place.tree.values():
        if advice := CONVERSIONS.get(source.suffix):
            raise InputError(f"{source}: {advice}")
    *others, last = dict.fromkeys(kind.name for kind in place.kinds)
    advice = ". If these tables have a label on every row, name its column in data.label_column"
    has_tables = any(source.suffix in tables.FORMAT.suffixes for source in place.tree.values())
    raise InputError(
        f"{place.path}: no dataset is recognised here; expected {', '.join(others)} or {last}{advice * has_tables}"
    )
