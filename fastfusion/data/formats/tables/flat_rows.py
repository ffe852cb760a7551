"""Rows of coordinates without column names: telling the joints from the index and time columns before them."""

import numpy as np

from fastfusion.data.formats.tables.columns import counts_up
from fastfusion.errors import InputError
from fastfusion.layouts import BY_JOINT_COUNT, Layout

NARROWEST_SKELETON = 24  # columns


def unflatten(origin: str, rows: np.ndarray, layout: Layout | None, channels: str | None) -> np.ndarray:
    """[T, V·C] to [T,V,C]. `layout` and `channels` are what the user has said, if anything."""
    counts = [layout.joints] if layout else sorted(BY_JOINT_COUNT)
    shapes = {joints * size: (joints, size) for joints in counts for size in range(len(channels or "xy"), 5)}
    if len(rows) > 1 and rows.size and rows[0, 0] in (0, 1) and counts_up(rows[:, 0]):
        rows = rows[:, 1:]
    width = rows.shape[1]
    with np.errstate(all="ignore"):
        leading = next(n for n in range(3) if n == 2 or not _is_counter(rows, n, surely=width - n in shapes))
    # The widths of the layouts lie close together: 1 + 33 × 3 = 25 × 4.
    found = [shapes[width - start] for start in range(leading + 1) if width - start in shapes]
    if not found:
        fitting = f"the {layout.joints} joints of {layout.name}" if layout else f"{', '.join(map(str, counts))} joints"
        raise InputError(
            f"{origin}: {width} columns of coordinates do not fit {fitting}. "
            "Name the columns (frame, x0, y0, ...), or give a layout file in data.layout"
        )
    if width - 1 in shapes and width in shapes and _ends_unchanging(rows):
        found.append(shapes[width - 1])
    if found == [(33, 2)] and not (layout or channels):
        found.append((22, 3))
    if len(found) > 1:
        choices = " or ".join(f"{joints} joints of {size} channels" for joints, size in found)
        raise InputError(f"{origin}: the {width} columns could hold {choices}. Name them, or set data.layout")
    joints, size = found[0]
    return rows[:, width - joints * size :].reshape(len(rows), joints, size)


def _is_counter(rows: np.ndarray, column: int, *, surely: bool) -> bool:
    """Whether a column keeps rising, and not as a joint's x may: along a curve, or in step with the next joint's.

    A few rows may rise by chance. That is good enough unless the rows also make sense with the column: `surely`.
    """
    if rows.shape[1] < column + 5 or not len(rows):
        return False
    values = rows[:, column].astype(np.float64)
    if len(rows) < 8 and not (len(rows) > 2 and np.ptp(np.diff(values)) < 0.05 * np.diff(values).mean()):
        return counts_up(values) and (not surely or values[0] == 0 != rows[0, column + 1])
    in_step = (rows[:, column + 2 : column + 5] - values[:, None]).std(0) < 0.3 * values.std()
    steps = np.diff(values)
    # A clock's steps are equal or jump about. They never change gradually.
    curved = np.abs(np.diff(steps)).max() < 0.25 * np.ptp(steps)
    return bool((steps > 0).all() and not (surely and (curved or in_step.any())))


def _ends_unchanging(rows: np.ndarray) -> bool:
    """Whether the last column could be a label: it never changes, unlike the same channel of the joint before."""
    unchanging = (np.nan_to_num(rows[:, -5:]) == np.round(np.nan_to_num(rows[:1, -5:]))).all(0)
    return bool(len(rows) > 2 and unchanging[-1] and not unchanging[:3].any())
