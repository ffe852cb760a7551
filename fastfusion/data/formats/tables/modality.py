"""Whether a table holds a skeleton or sensor channels."""

import contextlib

import numpy as np

from fastfusion.data.core.anatomy import Anatomy
from fastfusion.data.core.options import ColumnChoices
from fastfusion.data.core.sources import Source
from fastfusion.data.formats.names import channel_name, is_motion
from fastfusion.data.formats.tables.columns import is_named, sort_columns
from fastfusion.data.formats.tables.flat_rows import (
    NARROWEST_SKELETON,
    STACKED_ROWS,
    find_reading,
    jumps_about,
    stacked_joints,
)
from fastfusion.data.formats.tables.joint_columns import find_joints, names_a_body
from fastfusion.data.formats.tables.table import Table, read_table
from fastfusion.data.formats.tables.units import QUANTITY, split_unit
from fastfusion.errors import InputError


def modality_of_table(table: Table) -> str:
    """By the names of the columns, or else by their number and their values. The first rows are enough."""
    columns = sort_columns(table, ColumnChoices())
    names = [table.name(column) for column in columns.features if is_named(table, column)]
    narrow = len(columns.features) < NARROWEST_SKELETON
    sensors = sum(is_motion(channel_name(name)) for name in names)
    lengths = sum(QUANTITY.get(split_unit(name)[1] or table.unit) == "length" for name in names)
    if 2 * lengths > len(names) and not sensors:
        return "skeleton"
    with contextlib.suppress(InputError):
        joints = find_joints(table.origin, table.header, columns.features) if table.header else {}
        if joints and (names_a_body(joints) or "joint" in columns.roles):
            return "skeleton"
        if len(joints) > 1 and not (sensors or narrow):
            return "skeleton"
    if sensors:
        return "inertial"
    rows = table.numbers(columns.features)
    if narrow:
        return "skeleton" if not columns.roles.keys() & {"time", "clock"} and stacked_joints(rows) else "inertial"
    return modality_of_rows(rows)


def modality_of_rows(rows: np.ndarray) -> str:
    """Whether unnamed columns, enough of them for a skeleton, move as joints do or as sensor channels."""
    with contextlib.suppress(InputError):
        poses = find_reading("", rows, None, None).of(rows)
        if Anatomy([poses[..., :3]]).looks_like_body() is False:
            return "inertial"
    return "inertial" if jumps_about(rows) else "skeleton"


def sniff_modality(source: Source) -> str:
    head = read_table(source, head_only=True)
    if head.header is None and head.width <= 4:  # a row may be a joint, and it takes a few frames to tell
        head = read_table(source, head_only=True, head_rows=STACKED_ROWS)
    return modality_of_table(head)
