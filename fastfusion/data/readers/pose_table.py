"""Skeletons in tables: a row for each frame, for each tracked body in a frame, or for each joint."""

import re
from collections import defaultdict

import numpy as np

from fastfusion.data.limits import check_shape
from fastfusion.data.readers.columns import Columns, complete, counts_up, seconds, sort_columns
from fastfusion.data.readers.table import Table, words
from fastfusion.data.recording import Recording, skeleton_recording
from fastfusion.errors import InputError
from fastfusion.layouts import BY_JOINT_COUNT, Layout

_AXIS_WORDS = {"x": "x", "y": "y", "z": "z", "depth": "z"}
_CONFIDENCE_WORDS = (
    "c",
    "conf",
    "confidence",
    "score",
    "visibility",
    "vis",
    "v",
    "likelihood",
    "prob",
    "probability",
    "p",
    "s",
)
_NOT_JOINTS = re.compile(r"\b(b?box|presence)\b")

JointName = tuple[str, ...]


def read_poses(table: Table, layout: Layout | None, channels: str | None) -> Recording:
    """`layout` and `channels` are what the user has said, if anything."""
    columns = sort_columns(table)
    joints = _named_joints(table, columns)
    frames, times = _frames(table, columns)
    tracks = _tracks(table, columns, frames)
    if not joints:
        poses, named = unflatten(table.origin, table.numbers(columns.features), layout, channels), None
    else:
        named = "".join(next(iter(joints.values())))
        if "joint" in columns.roles and len(joints) == 1:
            poses, rows = _gather_joints(table, columns, next(iter(joints.values())), frames, tracks, layout)
            frames, times, tracks = (None if array is None else array[rows] for array in (frames, times, tracks))
        else:
            order = [
                column for name in _in_layout_order(table, list(joints), layout) for column in joints[name].values()
            ]
            poses = table.numbers(order).reshape(len(table.rows), len(joints), len(named))
    if frames is None:
        values = skeleton_recording(table.origin, poses).values
        return Recording(table.origin, values, named, rows_uncertain=table.has_empty_rows)
    return _place(table.origin, poses, named, frames, times, tracks)


def unflatten(origin: str, rows: np.ndarray, layout: Layout | None, channels: str | None) -> np.ndarray:
    """[T, V·C] to [T,V,C], without any leading index or time columns and any empty last column."""
    counts = [layout.joints] if layout else sorted(BY_JOINT_COUNT)
    shapes = {joints * size: (joints, size) for joints in counts for size in range(len(channels or "xy"), 5)}
    if len(rows) > 2 and rows.size and rows[0, 0] in (0, 1) and counts_up(rows[:, 0]):
        rows = rows[:, 1:]
    width = rows.shape[1]
    for _ in range(3):
        if rows.shape[1] in shapes or not rows.size:
            break
        if np.isnan(rows[:, -1]).all() and rows.shape[1] - 1 in shapes:
            rows = rows[:, :-1]
        elif (np.diff(rows[:, 0]) > 0).all() and (len(rows) > 7 or counts_up(rows[:, 0])):
            rows = rows[:, 1:]
    if rows.shape[1] not in shapes:
        fitting = f"the {layout.joints} joints of {layout.name}" if layout else f"{', '.join(map(str, counts))} joints"
        raise InputError(
            f"{origin}: {width} columns of coordinates do not fit {fitting}. "
            "Name the columns (frame, x0, y0, ...), or give a layout file in data.layout"
        )
    if shapes[rows.shape[1]] == (33, 2) and not (layout or channels):
        raise InputError(f"{origin}: 66 columns could be 33 joints in 2D or 22 in 3D. Set data.layout")
    return rows.reshape(len(rows), *shapes[rows.shape[1]])


def _named_joints(table: Table, columns: Columns) -> dict[JointName, dict[str, int]]:
    """Each joint's column for each channel, in the order x, y, z, c. Empty unless the names tell."""
    joints: dict[JointName, dict[str, int]] = defaultdict(dict)
    header, unknown = table.header or [], []
    for column in columns.features if header else ():
        name = words(header[column])
        if _NOT_JOINTS.search(" ".join(name)):
            continue
        places = [n for n, word in enumerate(name) if word in _AXIS_WORDS]
        places = places or [n for n, word in enumerate(name) if word in _CONFIDENCE_WORDS]
        if not places:
            unknown.append(header[column])
            continue
        channel = _AXIS_WORDS.get(name.pop(places[-1]), "c")
        if joints[tuple(name)].setdefault(channel, column) != column:
            raise InputError(
                f"{table.origin}: the column {header[column]} repeats {header[joints[tuple(name)][channel]]}"
            )
    located = {
        name: {c: found[c] for c in "xyzc" if c in found} for name, found in joints.items() if set(found) != {"c"}
    }
    fullest = max(located.values(), key=len, default={})
    for found in located.values():
        if lacking := sorted({"x", "y", *fullest} - set(found)):
            raise InputError(
                f"{table.origin}: the column {header[min(found.values())]} has no matching {lacking[0]} column"
            )
    if len(unknown) >= len(located) > 1:
        raise InputError(f"{table.origin}: is the column {unknown[0]} depth or confidence? Name such columns z or conf")
    return located


def _in_layout_order(table: Table, names: list[JointName], layout: Layout | None) -> list[JointName]:
    layout = layout or BY_JOINT_COUNT.get(len(names))
    known = [sorted(words(name)) for name in layout.joint_names] if layout else []
    if sorted(known) == sorted(map(sorted, names)):
        return sorted(names, key=lambda name: known.index(sorted(name)))
    numbers = {name: tuple(int(word) for word in name if word.isdecimal()) for name in names}
    if all(numbers.values()) and len(set(numbers.values())) == len(names):
        return sorted(names, key=numbers.__getitem__)
    if names == sorted(names) and len(names) > 8:
        raise InputError(f"{table.origin}: the joints are in alphabetical order, and their names are not the layout's")
    return names


def _frames(table: Table, columns: Columns) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Each row's frame number and time, where the table has them."""
    times = seconds(table, columns.roles["time"]) if "time" in columns.roles else None
    if "frame" not in columns.roles:
        return None if times is None else np.unique(times, return_inverse=True)[1], times
    frames = complete(table, columns.roles["frame"])
    for row in np.flatnonzero((frames != np.round(frames)) | (np.abs(frames) > 1e15))[:1]:
        raise table.error(row, columns.roles["frame"], f"{frames[row]:g} is not a frame number")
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
    table: Table,
    columns: Columns,
    channels: dict[str, int],
    frames: np.ndarray | None,
    tracks: np.ndarray | None,
    layout: Layout | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Poses from a table with a row for each joint, and the first row of each."""
    if frames is None:
        raise InputError(f"{table.origin}: has a row for each joint, so it needs a frame or time column")
    names = [tuple(words(text)) for text in table.texts(columns.roles["joint"])]
    places = {name: place for place, name in enumerate(_in_layout_order(table, list(dict.fromkeys(names)), layout))}
    keys = np.stack([frames, 0 * frames if tracks is None else tracks], 1)
    _, first_rows, pose_of_row = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    cells = pose_of_row.ravel() * len(places) + np.array([places[name] for name in names], int)
    if len(np.unique(cells)) < len(cells):
        raise InputError(f"{table.origin}: a joint appears twice in one frame; several bodies need a track_id column")
    check_shape(table.origin, (1, len(first_rows), len(places), len(channels)))
    poses = np.full((len(first_rows) * len(places), len(channels)), np.nan)
    poses[cells] = table.numbers(list(channels.values()))
    return poses.reshape(len(first_rows), len(places), -1), first_rows


def _place(
    origin: str,
    poses: np.ndarray,
    channels: str | None,
    frames: np.ndarray,
    times: np.ndarray | None,
    tracks: np.ndarray | None,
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
    values, track_of_slot = np.full(shape + poses.shape[1:], np.nan, np.float32), np.full(shape, -1)
    with np.errstate(over="ignore"):
        values[slots, places], track_of_slot[slots, places] = poses[order], owners
    return Recording(
        origin,
        values,
        channels,
        times=None if times is None else np.interp(np.arange(shape[1]), places, times[order] - times.min()),
        frame_numbers=first + step * np.arange(shape[1]),
        tracks=None if tracks is None else track_of_slot,
    )
