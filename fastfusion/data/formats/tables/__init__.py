"""Delimited text: table.py finds its cells, columns.py their roles, and the other modules the poses or signals."""

from fastfusion.data.core.recording import Recording
from fastfusion.data.core.sources import Source
from fastfusion.data.formats.format import FileFormat, Hints
from fastfusion.data.formats.signals import Signal
from fastfusion.data.formats.tables.modality import sniff_modality
from fastfusion.data.formats.tables.pose_table import pose_columns, read_poses
from fastfusion.data.formats.tables.sensor_table import read_signals, sensor_columns
from fastfusion.data.formats.tables.table import SUFFIXES, read_table


def _read_skeleton(source: Source, hints: Hints) -> Recording:
    table = read_table(source)
    return read_poses(table, pose_columns(table, hints), hints)


def _read_inertial(source: Source, hints: Hints) -> list[Signal]:
    table = read_table(source)
    return read_signals(table, sensor_columns(table, hints, source.stem), source.stem)


FORMAT = FileFormat(SUFFIXES, _read_skeleton, _read_inertial, sniff_modality=sniff_modality)
