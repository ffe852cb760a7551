"""Coordinates without column names: telling the joints from the counters, clocks and labels beside them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastfusion.data.core.anatomy import are_seen
from fastfusion.data.formats.tables.trends import ENOUGH_ROWS, book_of, counts_up, curves, rises
from fastfusion.errors import InputError
from fastfusion.layouts import BY_JOINT_COUNT, Layout

NARROWEST_SKELETON = 24  # columns
STACKED_ROWS = 300  # show whether each is a joint

_MOST_BOOKS = 4  # on either side
_FEWEST_JOINTS, _MOST_JOINTS = 10, 70
_USUAL_MOCAP_JOINTS = 22  # as likely as a built-in layout of the same width
_CLEARLY_TIGHTER = 1.3


class Reading(NamedTuple):
    """The columns from `start` up to `end` are joints of `size` channels."""

    start: int
    end: int
    size: int

    @property
    def joints(self) -> int:
        return (self.end - self.start) // self.size

    def of(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, self.start : self.end].reshape(len(rows), self.joints, self.size)


def unflatten(origin: str, rows: np.ndarray, layout: Layout | None, channels: str | None) -> np.ndarray:
    """[T, V·C] to [T,V,C]. `layout` and `channels` are what the user has said, if anything."""
    return find_reading(origin, rows, layout, channels).of(rows)


@np.errstate(all="ignore")
def find_reading(
    origin: str, rows: np.ndarray, layout: Layout | None, channels: str | None, *, exact: bool = False
) -> Reading:
    """With `exact`, every column is known to be a coordinate."""
    width = rows.shape[1]
    leading, trailing = ([], []) if exact or not rows.size else (_books(rows), _books(rows[:, ::-1]))
    if rows.size and not exact and len(rows) > 1 and rows[0, 0] in (0, 1) and counts_up(rows[:, 0]):
        starts = range(1, max(len(leading), 1) + 1)
    else:
        starts = range(len(leading) + 1)
    readings = [
        Reading(start, width - dropped, size)
        for start in starts
        for dropped in range(len(trailing) + 1)
        for size in range(len(channels or "xy"), 5)
        if width - dropped > start and (width - dropped - start) % size == 0
    ]
    counts = [layout.joints] if layout else sorted(BY_JOINT_COUNT)
    found = [reading for reading in readings if reading.joints in counts]
    if not layout and channels:
        found = found or [reading for reading in readings if reading.size == len(channels)]
    if not found:
        fitting = f"the {layout.joints} joints of {layout.name}" if layout else f"{', '.join(map(str, counts))} joints"
        raise InputError(
            f"{origin}: {width} columns of coordinates do not fit {fitting}. Name the columns (frame, x0, y0, ...), "
            'or set data.channels and data.joint_columns. For sensor data, set data.modalities to ["inertial"]'
        )
    # The layouts' widths lie close together, and other skeletons share them: 1 + 33 × 3 = 25 × 4, 21 × 2 = 14 × 3.
    rivals = [
        reading
        for reading in ([] if layout or channels else readings)
        if reading.joints >= _FEWEST_JOINTS and any(reading[:2] == o[:2] and (reading.size + o.size) % 2 for o in found)
    ]
    if len({reading.size for reading in found + rivals}) > 1:
        tight = _tightest(rows, dict.fromkeys(found + rivals))
        found = [reading for reading in tight if reading in found or reading.joints == _USUAL_MOCAP_JOINTS] or tight

    def doubt(reading: Reading) -> int:
        """Grows with each column that the reading keeps or drops against the evidence."""
        sides = (leading, reading.start), (trailing, width - reading.end)
        return sum(sum(evidence[dropped:]) for evidence, dropped in sides)

    least_doubt = min(map(doubt, found))
    found = [reading for reading in found if doubt(reading) == least_doubt]
    if len(found) > 1:
        choices = " or ".join(f"{reading.joints} joints of {reading.size} channels" for reading in found)
        raise InputError(
            f"{origin}: the {width} columns could hold {choices}. Name them, or set data.layout or data.joint_columns"
        )
    return found[0]


def _books(rows: np.ndarray) -> list[int]:
    """For each of the first columns that may be no coordinate: 1 if it is surely none, 0 if in doubt, and −1 if it
    is more likely a coordinate, as of a joint that is missing, stands still or moves one way.
    """
    evidence: list[int] = []
    for column in range(min(_MOST_BOOKS, rows.shape[1] - 5)):
        values = rows[:, column].astype(np.float64)
        if not (np.isnan(values[0]) or values[0] % 1 == 0 or (values[1:] >= values[:-1]).all() or rises(values)):
            break
        blank = np.all(~are_seen(rows[:, max(column - 1, 0) : column + 2]), axis=0)
        if blank[min(column, 1)] and blank.sum() > 1:
            evidence.append(-1)
        elif (values % 1 == 0).all() and _has_fractions(rows) and len(rows) > 1:
            evidence.append(1)
        elif (values % 1 == 0).all() and _among_whole_pixels(values[0], rows[0, _MOST_BOOKS:-_MOST_BOOKS]):
            evidence.append(-1)
        elif book_of(values) == "label":
            evidence.append(0)
        elif len(rows) > 2 and rises(values) and not _moves_like_a_joint(values, rows[:, column + 2 : column + 5]):
            evidence.append(int(len(rows) >= ENOUGH_ROWS and book_of(values) is not None))
        else:
            evidence += [-1] * bool((values[1:] >= values[:-1]).all())
            break
    return evidence


def _has_fractions(rows: np.ndarray) -> bool:
    """Whether hardly any coordinate is a whole number, apart from those of missing joints."""
    inner = rows[:, _MOST_BOOKS:-_MOST_BOOKS]
    return bool(((inner % 1 == 0) & (inner != 0) & (inner != -1)).mean() < 0.02) if inner.size else False


def _among_whole_pixels(value: float, others: np.ndarray) -> bool:
    return bool(((others > 0) & (others < 2 * value)).any() and (2 * others >= value).any())


def _moves_like_a_joint(values: np.ndarray, next_joint: np.ndarray) -> bool:
    """Whether a rising column does so along a curve, or in step with the same axis of the next joint."""
    return curves(values) or bool(((next_joint - values[:, None]).std(0) < 0.3 * values.std()).any())


def _tightest(rows: np.ndarray, readings: Iterable[Reading]) -> list[Reading]:
    """Those that the values do not rule out. Read wrongly, each channel mixes x, y and z, and so spreads further."""
    some = rows[:: len(rows) // 4 + 1].astype(np.float64)
    seen = are_seen(some)
    pose = np.where(seen, some, 0).sum(0) / seen.sum(0)
    spreads = {}
    for reading in readings:
        joints = reading.of(pose[None])[0]
        joints = joints[np.isfinite(joints).all(1)]
        variances = joints.var(0) if len(joints) > 4 else np.ones(1) * np.nan
        spreads[reading] = np.exp(np.log(variances + 1e-6 * variances.max()).mean() / 2)
    least = min(spreads.values(), key=lambda spread: np.nan_to_num(spread, nan=np.inf))
    fitting = {reading.size for reading, spread in spreads.items() if not spread > _CLEARLY_TIGHTER * least}
    return [reading for reading in spreads if reading.size in fitting]


@np.errstate(all="ignore")
def stacked_joints(rows: np.ndarray, layout: Layout | None = None) -> int | None:
    """How many joints a frame has, if each row is one: a row is then unlike the next, but like the one a frame on."""
    rows = np.nan_to_num(rows[:STACKED_ROWS], posinf=0, neginf=0)
    if not 2 <= rows.shape[1] <= 4 or len(rows) < _FEWEST_JOINTS:
        return None
    if layout and len(rows) == layout.joints:
        return layout.joints
    # A sensor that swings evenly repeats itself too, but smoothly.
    if np.abs(np.diff(rows, 2, axis=0)).mean() < 0.6 * np.abs(rows - rows.mean(0)).mean():
        return None
    from_row_to_row = np.abs(np.diff(rows, axis=0)).mean()
    repeating = (
        joints
        for joints in range(2, min(_MOST_JOINTS, len(rows) // 2) + 1)
        if np.abs(rows[joints:] - rows[:-joints]).mean() < 0.3 * from_row_to_row
    )
    joints = next(repeating, 0)
    return joints if joints >= _FEWEST_JOINTS else None


@np.errstate(all="ignore")
def jumps_about(rows: np.ndarray) -> bool:
    """Whether most columns change from row to row by as much as they differ from each other, as no body's do."""
    known = rows[:, np.isfinite(rows).all(0)]
    if len(known) < 4 or not known.size:
        return False
    return bool(np.median(np.abs(np.diff(known, axis=0))) > 0.6 * np.median(np.abs(np.diff(known, axis=1))))
