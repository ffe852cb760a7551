"""Joints that a tracker has put where no body could have them.

Distances are in reaches. A body's reach is the usual distance of its farthest joint from the median of its joints,
which is about a metre for an adult. docs/skeletons.md says how the limits were set.
"""

from typing import NamedTuple

import numpy as np

from fastfusion.data.core.anatomy import length_of

_FAR, _LEAP, _BODY_LEAP, _CALM_STEP = 2.5, 1.5, 5.0, 1.0
_CENTRE_LEAP = 0.5  # the centre does not swing as a limb does, and a whole clip is placed by it
_WINDOW = 7  # frames, of which fewer than half may be wild
_UNUSUAL = 4  # times the usual move; in a series of unrelated poses, leaps are the rule
_FEWEST_JOINTS = 5  # with fewer, there is no body to be far from


class Known(NamedTuple):
    """What is known of the body beforehand."""

    centre: tuple[int, ...] = ()
    least_reach: float = 0


def describe_wild_joints(known: Known) -> str:
    least = f", at least {known.least_reach:g}" if known.least_reach else ""
    return (
        "So is a wild joint. Call the median of a frame's joints its middle, and the usual distance of the farthest "
        f"joint from there the reach{least}. A joint that has jumped is wild while it is over {_FAR:g} reaches from "
        f"the middle, or over {_LEAP:g} from its median place in the {_WINDOW} frames around, both in space and on the "
        f"body ({_CENTRE_LEAP:g} for the joints {list(known.centre)}, if no other leaps as far). If the middle leaps "
        f"by {_BODY_LEAP:g}, space alone counts. A far joint with one value on every axis, such as 9999, is wild too."
    )


def wild_joints(points: np.ndarray, missing: np.ndarray, crowded: np.ndarray, known: Known) -> np.ndarray | None:
    """bool [T,V] for one track's coordinates [T,V,axes], or None where a glance shows that there are none.

    In frames that are `crowded` [T], the track may have passed to another person, so the body may leap or grow.
    """
    with np.errstate(all="ignore"):
        if points.shape[1] < _FEWEST_JOINTS or _is_calm(_held(points, missing), known):
            return None
        return _search(np.where(missing[..., None], np.nan, points.astype(np.float64)), crowded, known) & ~missing


def _held(points: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """Each joint where it was last seen, or else first. One that is never seen follows another."""
    if not missing.any():
        return points
    joints = np.where(missing.all(0), missing.all(0).argmin(), np.arange(missing.shape[1]))
    frames = np.maximum.accumulate(np.where(missing, missing.argmin(0), np.arange(len(points))[:, None]))
    return points[frames[:, joints], joints]


def _is_calm(points: np.ndarray, known: Known) -> bool:
    """The quick test that most clips pass: no joint jumps, and none starts with one value on every axis."""
    first, steps = points[0], np.square(points[1:] - points[:-1])
    if np.count_nonzero(first[:, 0] == first[:, 1]) and first[(first == first[:, :1]).all(1)].any():
        return False
    # A product with ones is many times faster than a sum over a short axis.
    ones = np.ones(points.shape[2], np.float32)
    squares = (steps.reshape(-1, len(ones)) @ ones).reshape(steps.shape[:2])
    for joint in known.centre:
        squares[:, joint] *= (_CALM_STEP / _CENTRE_LEAP) ** 2
    if (squared_step := squares.max(initial=0) / _CALM_STEP**2) < known.least_reach**2:
        return True
    ends = points[:: max(len(points) - 1, 1)]
    squared_reach = (np.square(ends - ends.sum(1, keepdims=True) / len(first)) @ ones).max(1).min()
    return bool(squared_step < squared_reach < np.inf)


def _search(points: np.ndarray, crowded: np.ndarray, known: Known) -> np.ndarray:
    """`points` has NaN for missing joints."""
    # Markers such as -9999 may be the rule, so nothing is measured by them.
    marked = (points == points[..., :1]).all(-1)
    ordinary = np.where(marked[..., None], np.nan, points)
    middles = _median(ordinary, 1)
    offsets = ordinary - middles[:, None]
    radii = length_of(offsets)
    usual = _median(radii, 0)
    if not (reach := np.fmax.reduce(usual)) > 0:
        return np.zeros_like(marked)
    growth = _median(radii, 1) / _median(usual, 0)  # of a body that nears the camera
    growth = np.fmax(np.where(crowded, growth, _running_median(growth)), 1)
    reaches, middles = np.fmax(reach * growth, known.least_reach)[:, None], middles[:, None]

    # Where most of a frame's joints are wild, so is its middle, and the joints that stayed are not to blame.
    near = np.fmin(length_of(points - middles), length_of(points - _running_median(middles))) <= _FAR * reaches
    in_space = _leaps(points) / reaches
    leaps = np.where(_leaps(middles) > _BODY_LEAP * reaches, in_space, np.minimum(in_space, _leaps(offsets) / reaches))
    limits = np.full(marked.shape, _LEAP)
    of_limbs = np.fmax.reduce(np.delete(leaps, known.centre, 1), 1, keepdims=True, initial=_CENTRE_LEAP)
    limits[:, known.centre] = np.minimum(of_limbs, _LEAP)
    return ~near | ((leaps > limits) & ~crowded[:, None])


def _leaps(points: np.ndarray) -> np.ndarray:
    """How far points [T,V,axes] are from their place in the frames around, or 0 where such moves are the rule."""
    if len(points) < 3:
        return np.zeros(points.shape[:2])
    usual_step = _median(length_of(np.diff(points, axis=0)), 0)
    if len(points) <= _WINDOW:  # most of a joint's few steps may be wild
        usual_step = _median(usual_step, 0)
    distances = length_of(points - _running_median(points))
    return np.where(distances < _UNUSUAL * usual_step, 0, distances)


def _median(values: np.ndarray, axis: int) -> np.ndarray:
    """The lower median, without NaN. `np.nanmedian` is far slower, and the mean of two values may be wild."""
    ordered = np.sort(values, axis)
    if not np.isnan(ordered.take(-1, axis)).any():
        return np.asarray(ordered.take((values.shape[axis] - 1) // 2, axis))
    places = np.maximum((~np.isnan(values)).sum(axis, keepdims=True) - 1, 0) // 2
    return np.take_along_axis(ordered, places, axis).squeeze(axis)


def _running_median(values: np.ndarray) -> np.ndarray:
    """Over the first axis. At the ends, the window stays whole."""
    width = min(_WINDOW, len(values))
    windows = np.clip(np.arange(len(values)) - width // 2, 0, len(values) - width)[:, None] + np.arange(width)
    return np.concatenate([_median(values[windows[start : start + 4096]], 1) for start in range(0, len(values), 4096)])
