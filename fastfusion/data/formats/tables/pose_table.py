"""Skeletons in tables: a row for each frame, for each tracked body in a frame, or for each joint."""

import dataclasses

import numpy as np

from fastfusion.data.core.limits import check_shape
from fastfusion.data.core.recording import Recording, skeleton_recording
from fastfusion.data.formats.names import words
from fastfusion.data.formats.tables.columns import Columns, seconds, sort_columns
from fastfusion.data.formats.tables.flat_rows import unflatten
from fastfusion.data.formats.tables.joint_columns import find_joints, in_layout_order
from fastfusion.data.formats.tables.table import Table
from fastfusion.errors import InputError
from fastfusion.layouts import Layout

_SPARSEST = 1000  # frames spanned for each row


def read_poses(table: Table, layout: Layout | None, channels: str | None) -> Recording:
    """`layout` and `channels` are what the user has said, if anything."""
    columns = sort_columns(table)
    joints = find_joints(table.origin, table.header, columns.features) if table.header else {}
    frames, times = _frames(table, columns)
    tracks = _tracks(table, columns, frames)
    first_joint, named_layout = next(iter(joints.values()), {}), None
    if not joints:
        poses = unflatten(table.origin, table.numbers(columns.features), layout, channels)
    elif "joint" in columns.roles and len(joints) == 1:
        names = [tuple(words(text)) for text in table.texts(columns.roles["joint"])]
        order, named_layout = in_layout_order(table.origin, list(dict.fromkeys(names)), layout)
        places = {name: place for place, name in enumerate(order)}
        poses, rows = _gather_joints(table, np.array([places[name] for name in names]), first_joint, frames, tracks)
        frames, times, tracks = (None if array is None else array[rows] for array in (frames, times, tracks))
    else:
        order, named_layout = in_layout_order(table.origin, list(joints), layout)
        poses = table.numbers([column for name in order for column in joints[name].values()])
        poses = poses.reshape(len(table.rows), len(joints), -1)
    if frames is None:
        recording = dataclasses.replace(skeleton_recording(table.origin, poses), rows_uncertain=table.has_empty_rows)
    else:
        recording = _place(table.origin, poses, frames, times, tracks)
    return dataclasses.replace(recording, channels="".join(first_joint) or None, layout=named_layout)


def _frames(table: Table, columns: Columns) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Each row's frame number and time, where the table has them."""
    times = seconds(table, columns.roles["time"]) if "time" in columns.roles else None
    if "frame" not in columns.roles:
        return None if times is None else np.unique(times, return_inverse=True)[1], times
    frames = table.complete(column := columns.roles["frame"])
    table.refuse((frames != np.round(frames)) | (np.abs(frames) > 1e15), column, "{cell} is not a frame number")
    return frames.astype(np.int64), times


def _tracks(table: Table, columns: Columns, frames: np.ndarray | None) -> np.ndarray | None:
    if "track" not in columns.roles:
        return None
    # A tracker leaves the ID empty until it is sure. Such rows stand alone, and are joined up later by position.
    names = [text.removesuffix(".0") or f"row {row}" for row, text in enumerate(table.texts(columns.roles["track"]))]
    tracks = np.unique(names, return_inverse=True)[1]
    if tracks.max() == len(tracks) - 1 and (frames is None or len(np.unique(frames)) == len(frames)):
        return None  # merely a number for each row
    if frames is None and tracks.any():
        raise InputError(f"{table.origin}: has several tracks, so it needs a frame or time column")
    return tracks


def _gather_joints(
    table: Table, joints: np.ndarray, channels: dict[str, int], frames: np.ndarray | None, tracks: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Poses from a table with a row for each joint, and the first row of each."""
    if frames is None:
        raise InputError(f"{table.origin}: has a row for each joint, so it needs a frame or time column")
    keys = np.stack([frames, 0 * frames if tracks is None else tracks], 1)
    _, first_rows, pose_of_row = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    shape = (len(first_rows), int(joints.max()) + 1, len(channels))
    if len(np.unique(pose_of_row.ravel() * shape[1] + joints)) < len(joints):
        raise InputError(f"{table.origin}: a joint appears twice in one frame; several bodies need a track_id column")
    check_shape(table.origin, (1, *shape))
    poses = np.full(shape, np.nan)
    poses[pose_of_row.ravel(), joints] = table.numbers(list(channels.values()))
    return poses, first_rows


def _place(
    origin: str, poses: np.ndarray, frames: np.ndarray, times: np.ndarray | None, tracks: np.ndarray | None
) -> Recording:
    """Puts each pose in its frame. A frame that the table skips has no body."""
    first = frames.min()
    step = int(np.gcd.reduce(frames - first)) or 1
    owners = np.zeros(len(frames), int) if tracks is None else tracks
    order = np.lexsort((owners, frames))
    places, owners = (frames[order] - first) // step, owners[order]
    for row in np.flatnonzero((np.diff(places) == 0) & (np.diff(owners) == 0))[:1]:
        advice = "several bodies need a track_id column" if tracks is None else "a track may appear only once"
        raise InputError(f"{origin}: frame {frames[order[row]]} has more than one row; {advice}")
    slots = np.arange(len(places)) - np.searchsorted(places, places)
    shape = (int(slots.max()) + 1, int(places[-1]) + 1)
    check_shape(origin, shape + poses.shape[1:])
    if shape[1] > _SPARSEST * len(frames):
        raise InputError(f"{origin}: {len(frames):,} rows span frames {first:,} to {frames.max():,}; is one mistyped?")
    values, track_of_slot = np.full(shape + poses.shape[1:], np.nan, np.float32), np.full(shape, -1)
    with np.errstate(over="ignore"):
        values[slots, places], track_of_slot[slots, places] = poses[order], owners
    return Recording(
        origin,
        values,
        times=None if times is None else np.interp(np.arange(shape[1]), places, times[order]),
        frame_numbers=first + step * np.arange(shape[1]),
        tracks=None if tracks is None else track_of_slot,
    )
