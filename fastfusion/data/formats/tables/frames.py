"""Putting a table's poses in their frames, so that what the file skips stays a gap."""

import numpy as np

from fastfusion.data.core.limits import check_shape
from fastfusion.data.core.recording import Recording, are_gaps
from fastfusion.data.formats.tables.clock import LONGEST_STEP_BACK, RESTART
from fastfusion.errors import InputError

_SPARSEST = 1000  # frames spanned for each row
_SAME_POSE = 0.5  # of the body's size


def place_poses(
    origin: str,
    poses: np.ndarray,
    frames: np.ndarray,
    times: np.ndarray | None,
    tracks: np.ndarray | None,
    *,
    evenly_numbered: bool = True,
) -> Recording:
    """`poses` [N,V,C] as a recording. A frame that the numbers or the clock skip has no body.

    Without `evenly_numbered`, the frame numbers are a camera's, of which a tracker used as many as it could.
    """
    owners = np.zeros(len(frames), int) if tracks is None else tracks
    order = np.lexsort((owners, frames))
    order = order[~_repeats(origin, poses[order], frames[order], owners[order], tracked=tracks is not None)]
    numbers, first_rows, frame_of_row = np.unique(frames[order], return_index=True, return_inverse=True)
    steps = np.diff(numbers)
    steps = steps // (np.gcd.reduce(steps) or 1) if evenly_numbered else _with_gaps(np.ones_like(steps), steps)
    if times is not None:
        times = times[order[first_rows]]
        for frame in np.flatnonzero(np.diff(times) < -LONGEST_STEP_BACK)[:1]:
            raise InputError(f"{origin}: after frame {numbers[frame]}, {RESTART}")
        times = np.maximum.accumulate(times)
        steps = _with_gaps(steps, np.diff(times))
    slots = np.arange(len(order)) - first_rows[frame_of_row]
    owners = slots if tracks is None else owners[order]
    shape = (int(slots.max()) + 1, int(steps.sum(dtype=np.float64)) + 1)
    check_shape(origin, shape + poses.shape[1:])
    if shape[1] > _SPARSEST * len(frames):
        raise InputError(f"{origin}: {len(frames):,} rows span {shape[1]:,} frames; is one mistyped?")
    places, every = np.r_[0, np.cumsum(steps)], np.arange(shape[1])
    values, track_of_slot = np.full(shape + poses.shape[1:], np.nan, np.float32), np.full(shape, -1)
    with np.errstate(over="ignore"):
        values[slots, places[frame_of_row]], track_of_slot[slots, places[frame_of_row]] = poses[order], owners
    return Recording(
        origin,
        values,
        times=None if times is None else np.interp(every, places, times),
        frame_numbers=np.interp(every, places, numbers),
        tracks=None if tracks is None and not slots.any() else track_of_slot,
    )


def _with_gaps(steps: np.ndarray, durations: np.ndarray) -> np.ndarray:
    """`steps` in frames, lengthened where they last much longer than usual. If many do, the clock is just uneven."""
    if not len(steps):
        return steps
    usual, gaps = np.median(durations / steps), are_gaps(durations / steps)
    if not usual > 0 or 3 * gaps.sum() > len(steps):
        return steps
    return np.where(gaps, np.round(np.minimum(durations / usual, 1e15)), steps).astype(np.int64)


def _repeats(origin: str, poses: np.ndarray, frames: np.ndarray, owners: np.ndarray, *, tracked: bool) -> np.ndarray:
    """Which sorted rows give a frame again, as a logger may now and then. A row of another body is not one."""
    again = np.r_[False, (np.diff(frames) == 0) & (np.diff(owners) == 0)]
    if not len(rows := np.flatnonzero(again)):
        return again
    first, second = (np.nan_to_num(poses[some], posinf=0, neginf=0).clip(-1e15, 1e15) for some in (rows - 1, rows))
    again[rows] = np.abs(second - first).mean((1, 2)) <= _SAME_POSE * first.std(1).mean(1)
    if 3 * len(rows) > len(frames) or (tracked and not again[rows].all()):
        advice = "a track may appear only once" if tracked else "several bodies need a track_id column"
        raise InputError(f"{origin}: frame {frames[rows[again[rows].argmin()]]} has more than one row; {advice}")
    return again
