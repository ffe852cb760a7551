"""Delimited text: table.py finds its cells, columns.py their roles, and the other modules the poses or signals."""

from fastfusion.data.core.sources import Source
from fastfusion.data.formats.format import FileFormat
from fastfusion.data.formats.names import SENSOR_WORD, words
from fastfusion.data.formats.tables.columns import sort_columns
from fastfusion.data.formats.tables.flat_rows import NARROWEST_SKELETON
from fastfusion.data.formats.tables.pose_table import read_poses
from fastfusion.data.formats.tables.sensor_table import read_signals
from fastfusion.data.formats.tables.table import SUFFIXES, read_table


def _sniff_modality(source: Source) -> str:
    head = read_table(source, head_only=True)
    columns = sort_columns(head)
    sensors = any(SENSOR_WORD.fullmatch(word) for name in head.header or () for word in words(name))
    narrow = len(columns.features) < NARROWEST_SKELETON and "joint" not in columns.roles
    return "inertial" if sensors or narrow else "skeleton"


FORMAT = FileFormat(
    SUFFIXES,
    lambda source, hints: read_poses(read_table(source), hints.layout, hints.channels),
    lambda source: read_signals(read_table(source), source.stem),
    sniff_modality=_sniff_modality,
)
