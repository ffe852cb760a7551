"""Skeletons in tables: a row for each frame, for each tracked body in a frame, or for each joint."""

import dataclasses
import re

import numpy as np

from fastfusion.data.core.anatomy import Anatomy
from fastfusion.data.core.limits import check_shape
from fastfusion.data.core.recording import Recording, skeleton_recording
from fastfusion.data.formats.format import Hints
from fastfusion.data.formats.names import words
from fastfusion.data.formats.tables.clock import LONGEST_STEP_BACK, RESTART, row_times, time_column
from fastfusion.data.formats.tables.columns import Columns, pick, sort_columns
from fastfusion.data.formats.tables.flat_rows import find_reading, stacked_joints
from fastfusion.data.formats.tables.frames import place_poses
from fastfusion.data.formats.tables.joint_columns import JointName, find_joints, in_layout_order, spelled_out
from fastfusion.data.formats.tables.table import Table
from fastfusion.data.formats.tables.units import QUANTITY, split_unit
from fastfusion.errors import InputError
from fastfusion.layouts import MSR20

_MSR_ACTION3D = re.compile(r"a[0-9]{2}_s[0-9]{2}_e[0-9]{2}(_skeleton(3D)?)?\.txt$")
_NO_TRACK = ("", "-1", "nan")


def pose_columns(table: Table, hints: Hints) -> Columns:
    columns = sort_columns(table, hints)
    if hints.joint_columns:
        columns = columns.keeping(table, pick(table, "joint_columns", hints.joint_columns))
    if table.header and find_joints(table.origin, table.header, columns.features):
        return columns
    rows = table.numbers(columns.features)
    if _is_msr(table, columns) or stacked_joints(rows, hints.layout):
        return dataclasses.replace(columns, size=rows.shape[1])
    start, end, size = find_reading(table.origin, rows, hints.layout, hints.channels, exact=bool(hints.joint_columns))
    return columns.keeping(table, columns.features[start:end], size)


def read_poses(table: Table, columns: Columns, hints: Hints) -> Recording:
    """`columns` come from `pose_columns`, perhaps of a table of which this is a part."""
    if columns.size == len(columns.features):
        return _read_stacked(table, columns, hints)
    frames, times = _frames(table, columns)
    tracks = _tracks(table, columns, frames)
    rows, order, layout, channels = np.arange(len(table.rows)), list[JointName](), None, dict[str, int]()
    if columns.size:
        poses = table.numbers(columns.features).reshape(len(rows), -1, columns.size)
    else:
        joints = find_joints(table.origin, table.header or (), columns.features)
        channels = next(iter(joints.values()))
        if (column := columns.first("joint")) is not None and len(joints) == 1:
            names = [tuple(words(text)) for text in table.texts(column)]
            order, layout = in_layout_order(table.origin, list(dict.fromkeys(names)), hints.layout)
            poses, rows = _gather_joints(table, names, order, channels, frames, tracks)
        else:
            bodies = _bodies(table, joints)
            order, layout = in_layout_order(table.origin, list(bodies[0]), hints.layout)
            poses = table.numbers([column for body in bodies for name in order for column in body[name].values()])
            poses = poses.reshape(-1, len(order), len(channels))
            if len(bodies) > 1:
                frames, tracks = rows if frames is None else frames, None
                rows = rows.repeat(len(bodies))
    if frames is None:
        recording = dataclasses.replace(skeleton_recording(table.origin, poses), rows_uncertain=table.has_empty_rows)
    else:
        times, tracks = (None if array is None else array[rows] for array in (times, tracks))
        if len(rows) > len(table.rows):
            tracks = np.arange(len(rows)) % (len(rows) // len(table.rows))
        counted = "frame" in columns.roles or times is not None
        recording = place_poses(table.origin, poses, frames[rows], times, tracks, evenly_numbered=counted)
    unit = split_unit(table.name(channels["x"]))[1] if channels else ""
    return dataclasses.replace(
        recording,
        channels="".join(channels) if channels and not table.made_up_axes else None,
        layout=layout,
        subject=columns.subject_of(table),
        joint_names=layout.joint_names if layout else spelled_out(order),
        unit=next((stated for stated in (unit, table.unit) if QUANTITY.get(stated) == "length"), None),
    )


def _read_stacked(table: Table, columns: Columns, hints: Hints) -> Recording:
    """A row for each joint, frame after frame, with nothing that numbers either."""
    rows = table.numbers(columns.features)
    joints = MSR20.joints if _is_msr(table, columns) else stacked_joints(rows, hints.layout)
    if not joints or len(rows) % joints:
        raise InputError(
            f"{table.origin}: has a row for each joint, but {len(rows):,} rows are not whole frames of "
            f"{joints or 'its'} joints. Is the file cut short, or data.layout wrong?"
        )
    recording = skeleton_recording(table.origin, rows.reshape(-1, joints, columns.size))
    # Other sets name their files in the same way.
    if _is_msr(table, columns) and not Anatomy([recording.values[0, ..., :3]]).contradiction(MSR20):
        return dataclasses.replace(recording, layout=MSR20)
    return recording


def _is_msr(table: Table, columns: Columns) -> bool:
    return len(columns.features) == 4 and bool(_MSR_ACTION3D.search(table.origin))


def _bodies(table: Table, joints: dict[JointName, dict[str, int]]) -> list[dict[JointName, dict[str, int]]]:
    """The joints of each body, where their names start with its own and a colon, as in "anna:nose x"."""
    bodies: dict[str, dict[JointName, dict[str, int]]] = {}
    for name, channels in joints.items():
        owner = table.name(channels["x"]).rpartition(":")[0]
        bodies.setdefault(owner, {})[name[len(words(owner)) :] if owner else name] = channels
    first, *others = bodies.values()
    alike = len(first) > 1 and all(body.keys() == first.keys() for body in others)
    return [first, *others] if alike else [joints]


def _frames(table: Table, columns: Columns) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Each row's frame number and time, where the table has them."""
    times = row_times(table, columns, of_poses=True)
    column = columns.first("frame")
    if column is None and times is None:
        column = time_column(table, columns, of_poses=True) if "time" in columns.roles else columns.first("count")
    if column is not None:
        frames = table.complete(column)
        table.refuse((frames != np.round(frames)) | (np.abs(frames) > 1e15), column, "{cell} is not a frame number")
        return frames.astype(np.int64), times
    if times is None:
        return None, None
    # Rows may come in any order, or body after body. One body's rows that start again are two recordings.
    back = np.diff(times, prepend=times[0]) < -LONGEST_STEP_BACK
    if 10 * back.sum() < len(back) and not {"track", "joint"} & columns.roles.keys():
        table.refuse(back, time_column(table, columns, of_poses=True) or 0, RESTART)
    return np.unique(times, return_inverse=True)[1], times


def _tracks(table: Table, columns: Columns, frames: np.ndarray | None) -> np.ndarray | None:
    if (column := columns.first("track")) is None:
        return None
    # A tracker gives no ID until it is sure. Such rows stand alone, and are joined up later by position.
    names = [text.removesuffix(".0").lower() for text in table.texts(column)]
    if "joint" not in columns.roles:
        names = [f"row {row}" if name in _NO_TRACK else name for row, name in enumerate(names)]
    tracks = np.unique(names, return_inverse=True)[1]
    if tracks.max() == len(tracks) - 1 and (frames is None or len(np.unique(frames)) == len(frames)):
        return None  # merely a number for each row
    if frames is None and tracks.any():
        raise InputError(f"{table.origin}: has several tracks, so it needs a frame or time column")
    return tracks


def _gather_joints(
    table: Table,
    names: list[JointName],
    order: list[JointName],
    channels: dict[str, int],
    frames: np.ndarray | None,
    tracks: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Poses of the joints in `order` from a table whose rows are the joints `names`, and the first row of each."""
    if frames is None:
        raise InputError(f"{table.origin}: has a row for each joint, so it needs a frame or time column")
    places = {name: place for place, name in enumerate(dict.fromkeys([*order, *names]))}
    joints = np.array([places[name] for name in names])
    keys = np.stack([frames, 0 * frames if tracks is None else tracks], 1)
    _, first_rows, pose_of_row = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    shape = (len(first_rows), len(places), len(channels))
    if len(np.unique(pose_of_row.ravel() * shape[1] + joints)) < len(joints):
        raise InputError(f"{table.origin}: a joint appears twice in one frame; several bodies need a track_id column")
    check_shape(table.origin, (1, *shape))
    poses = np.full(shape, np.nan)
    poses[pose_of_row.ravel(), joints] = table.numbers(list(channels.values()))
    return poses[:, : len(order)], first_rows
