"""What a column's values say of it. Measurements wander; counters, clocks and labels do not."""

from typing import Literal

import numpy as np

Book = Literal["counter", "clock", "label"]

ENOUGH_ROWS = 8  # fewer may rise or stand still by chance
_MANY_ROWS = 50  # a measurement does not rise for so long, unless along a curve


def is_whole(values: np.ndarray) -> bool:
    return bool(((values == np.round(values)) | np.isnan(values)).all())


def is_steady(values: np.ndarray) -> bool:
    """Whether the values are constant, or constant in runs."""
    return bool(3 * np.count_nonzero(values[1:] != values[:-1]) < len(values))


def rises(values: np.ndarray) -> bool:
    """A clock may repeat a value, and now and then restart."""
    rising, falling = np.count_nonzero(values[1:] > values[:-1]), np.count_nonzero(values[1:] < values[:-1])
    return bool(2 * rising >= len(values) and 10 * falling < len(values) - 1)


def counts_up(values: np.ndarray) -> bool:
    """Whether the values are whole numbers in steps of one."""
    return bool(values[0] == np.round(values[0]) and (np.diff(values) == 1).all())


def curves(values: np.ndarray) -> bool:
    """Whether the steps change gradually. A clock's are equal or jump about."""
    steps = np.diff(values)
    if len(steps) < 3 or np.ptp(steps) < 0.01 * abs(steps.mean()):
        return False
    steps -= steps.mean()
    return bool(np.abs(np.diff(steps)).max() < 0.4 * np.ptp(steps) or steps[1:] @ steps[:-1] > 0.5 * steps @ steps)


def unevenness(values: np.ndarray) -> float:
    """How much most steps differ from the usual one, as a share of it."""
    steps = np.diff(values)
    usual_step = np.median(steps) if len(steps) else 0
    return float(np.quantile(np.abs(steps / usual_step - 1), 0.8)) if usual_step > 0 else np.inf


def book_of(column: np.ndarray) -> Book | None:
    """The kind of bookkeeping that a column looks like, if any. Empty cells do not count."""
    values = column[np.isfinite(column)].astype(np.float64)
    if is_steady(values) or not len(values):
        return "label" if is_whole(values) else None
    if not rises(values):
        return None
    if np.median(np.diff(values)) == 1 and is_whole(values):
        return "counter"
    return "clock" if unevenness(values) < 0.05 or (len(values) >= _MANY_ROWS and not curves(values)) else None


def time_is_last(sample: np.ndarray) -> bool:
    """Whether [N,a,b] is [clips, channels, samples], as in aeon and PyTorch. A signal changes gradually with time."""
    _, first, last = sample.shape
    if first == 1 or last <= first:
        return first == 1
    with np.errstate(all="ignore"):
        values = np.nan_to_num(sample.astype(np.float64), posinf=0, neginf=0)
        along_first, along_last = (np.abs(np.diff(values, axis=axis)).mean() for axis in (1, 2))
    # Signals that are like noise, as those of muscles are, leave only the lengths to go by.
    return bool(along_last < 0.7 * along_first or (last > 8 * first and along_last < 1.2 * along_first))
