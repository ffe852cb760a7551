"""Recognising recorded frames again after they were cut at other places, rounded, renamed or moved.

A mark sums up a few consecutive frames as a point. Two takes of one movement differ at least by the sensor's noise, and
a copy by far less, so two marks are of the same frames if they lie within a small share of that noise. A run keeps a
few marks of each clip, its landmarks, and every position of a new clip is looked up among them.

Runs record the points, so their definition must not change.
"""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastfusion.data.core.recording import Recording
from fastfusion.data.core.sources import Video
from fastfusion.data.core.store import ClipStore
from fastfusion.data.splits import video_key

_SIZE = 12
MARK = np.dtype([("clip", "<i4"), ("radius", "<f4"), ("point", "<f4", _SIZE)])

_NO_MARKS = np.empty(0, MARK)
_CLIPS_AT_ONCE = 16
_WINDOW, _BODY_WINDOW, _JOINTS_OF_A_BODY = 16, 4, 8  # a frame of a whole body says more than one of a sensor
_SHARE_OF_JITTER, _SHARE_OF_PACE = 0.02, 0.002  # these make up a mark's radius
_SHARE_WHEN_UNROUNDED = 0.2  # of the radius
_FRAMES_PER_LANDMARK, _LANDMARKS_PER_CLIP = 32, 3
_SKETCH_RADIUS = 0.2  # a sketch has the length 1


def marks_of(stores: Sequence[ClipStore | None], clip: int) -> Iterator[np.ndarray]:
    """For the skeleton store and the inertial one, a mark at each of the clip's positions."""
    return (_marks_along({clip: frames}, window) for frames, window in _changing_frames(stores, clip))


def _changing_frames(stores: Sequence[ClipStore | None], clip: int) -> Iterator[tuple[np.ndarray, int]]:
    """For each store that has enough of them, the frames and how many make a mark."""
    for store, is_body in zip(stores, (True, False), strict=True):
        if store is None or not store.frames[clip]:
            continue
        frames = _rows(store, clip, is_body)
        frames = frames[np.diff(frames, axis=0, prepend=np.nan).any(1)]  # a repeated frame says nothing new
        window = _BODY_WINDOW if store.joints >= _JOINTS_OF_A_BODY else _WINDOW
        if len(frames) >= window:
            yield frames, window


def _marks_along(clips: dict[int, np.ndarray], window: int) -> np.ndarray:
    """Of several clips' frames at once, since a short clip costs more in NumPy's calls than in arithmetic."""
    frames, owners = np.concatenate([*clips.values()]), np.repeat([*clips], [*map(len, clips.values())])
    over_time, over_channels = _basis(window, frames.shape[1])
    points = np.einsum("tkw,wk->tk", sliding_window_view(frames @ over_channels, window, 0), over_time)
    pace, jitter = (sliding_window_view(_change(frames, order), window - order) for order in (1, 2))
    first, last = owners[: len(points)], owners[window - 1 :]
    marks = _marks(np.where(first == last, first, -1), points, pace, jitter)
    return marks.compress(marks["clip"] >= 0)


def landmarks_of(stores: Sequence[ClipStore | None], clips: Iterable[int]) -> np.ndarray:
    """From each stretch of each clip, the mark that rounding is least likely to spoil."""
    chosen = [_NO_MARKS]
    for marks in (marks for clip in clips for marks in marks_of(stores, clip)):
        stretch = min(max(len(marks) // _LANDMARKS_PER_CLIP, 1), _FRAMES_PER_LANDMARK)
        radii = marks["radius"][: len(marks) // stretch * stretch].reshape(-1, stretch)
        chosen.append(marks[radii.argmax(1) + stretch * np.arange(len(radii))])
    return np.concatenate(chosen)


def outline_of(recording: Recording | Video) -> np.ndarray:
    """Marks of a file's own rows, for a clip that shows them only in part or resampled.

    One is of rows from all over the file. The other is of those around its peak, and so outlasts a trimming.
    """
    if isinstance(recording, Video):
        return np.array([(0, 0.5, list(hashlib.sha256(video_key(Video(recording.source))).digest()[:_SIZE]))], MARK)
    values = recording.values[0].reshape(recording.frames, -1)
    inner = np.abs(values[_WINDOW:-_WINDOW, 0])
    peak = _WINDOW + int(np.argmax(np.where(np.isfinite(inner), inner, 0))) if len(inner) else 0
    rows = np.stack([np.linspace(0, len(values) - 3, _WINDOW).astype(int), peak - _WINDOW // 2 + np.arange(_WINDOW)])
    frames = values[(rows + np.arange(3)[:, None, None]).clip(0, len(values) - 1)].astype(np.float64)
    frames = np.where(np.isfinite(frames).all(0), frames, 0)  # each row, with the two after it for its noise
    over_time, over_channels = _basis(_WINDOW, values.shape[1])
    return _marks(0, (frames[0] @ over_channels * over_time).sum(1), _change(frames, 1)[0], _change(frames, 2)[0])


def sketches_of(stores: Sequence[ClipStore | None], clips: Iterable[int]) -> np.ndarray:
    """A mark of each whole clip's slowest changes, which outlast smoothing, resampling and a change of units.

    Another take may come as near, so a sketch proves nothing alone.
    """
    sketches = []
    for clip in clips:
        held = [(store, store is stores[0]) for store in stores if store is not None and store.frames[clip] > 1]
        for store, is_body in held[:1]:
            frames = _rows(store, clip, is_body)
            waves = np.cos(np.pi * np.outer(1 + np.arange(_SIZE) % 3, (np.arange(len(frames)) + 0.5) / len(frames)))
            slow = waves @ frames
            if not is_body:  # each sensor has a unit of its own
                sensors = slow.reshape(_SIZE, -1, 1 if slow.shape[1] % 3 else 3)
                sensors /= np.maximum(np.linalg.norm(sensors, axis=(0, 2), keepdims=True), 1e-30)
            point = (slow * _basis(_WINDOW, frames.shape[1])[1].T).sum(1)
            sketches.append((clip, _SKETCH_RADIUS, point / max(float(np.linalg.norm(point)), 1e-30)))
    return np.array(sketches, MARK)


class Finder:
    """Looks marks up among known ones."""

    def __init__(self, known: np.ndarray) -> None:
        from scipy.spatial import KDTree

        # The tree would compare a point with every one of its copies.
        points, first = np.unique(known["point"], axis=0, return_index=True)
        self._clips, self._tree = known["clip"][first], KDTree(points)

    def clips_with(self, marks: np.ndarray) -> np.ndarray:
        """For each mark, a known clip that has it, or −1."""
        clips = np.full(len(marks), -1)
        if (hits := self._tree.query_ball_point(marks["point"], marks["radius"], return_length=True) > 0).any():
            clips[hits] = self._clips[self._tree.query(marks["point"][hits])[1]]
        return clips


def overlaps(stores: Sequence[ClipStore | None], clips: np.ndarray) -> set[tuple[int, int]]:
    """Pairs of these clips that hold the very same frames, as windows do that slid over one recording.

    Most data has none, so a sample is looked at first. It is large enough to hold neighbours if they were shuffled.
    """

    def pairs(some: np.ndarray) -> set[tuple[int, int]]:
        held = ((clip, *first) for clip in some.tolist() if (first := next(_changing_frames(stores, clip), None)))
        batches = itertools.groupby(held, lambda one: (one[2], one[1].shape[1], one[0] // _CLIPS_AT_ONCE))
        each = [_marks_along({clip: frames for clip, frames, _ in batch}, window) for (window, *_), batch in batches]
        marks = np.concatenate([_NO_MARKS, *each])
        marks = marks.take(np.argsort(marks["point"][:, 0], kind="stable"))
        same = np.linalg.norm(np.diff(marks["point"], axis=0), axis=1) < _SHARE_WHEN_UNROUNDED * marks["radius"][1:]
        found = zip(marks["clip"][:-1][same].tolist(), marks["clip"][1:][same].tolist(), strict=True)
        return {(first, second) for first, second in found if first != second}

    return pairs(clips) if pairs(clips[: int(4 * np.sqrt(len(clips)))]) else set()


def _rows(store: ClipStore, clip: int, is_body: bool) -> np.ndarray:
    return _poses(store[clip][0]) if is_body else store[clip][0, :, 0].astype(np.float64)


def _poses(joints: np.ndarray) -> np.ndarray:
    """[T,2V]: x and y, centred and scaled in each frame, because cleaning scales a clip by all of its frames."""
    points = joints[..., :2].astype(np.float64)
    points = (points - points.mean(1, keepdims=True)).reshape(len(points), -1)
    return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-30)


@functools.cache
def _basis(window: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal cosines: column k of the two, multiplied, gives coordinate k of a window's point."""
    waves = [np.cos(np.pi * np.outer((np.arange(n) + 0.5) / n, np.arange(1, _SIZE + 1) % n)) for n in (window, width)]
    over_time, over_channels = (wave / np.linalg.norm(wave, axis=0) for wave in waves)
    return over_time, over_channels


def _change(frames: np.ndarray, order: int) -> np.ndarray:
    return np.sqrt(np.square(np.diff(frames, order, axis=0)).mean(-1))


def _marks(clip: int | np.ndarray, points: np.ndarray, pace: np.ndarray, jitter: np.ndarray) -> np.ndarray:
    """`pace` and `jitter` hold the first and second differences within each mark. Their medians ignore a glitch.

    Frames that stand still look like any others that do, so they get no mark.
    """
    pace, jitter = (np.sort(change)[:, (change.shape[1] - 1) // 2] for change in (pace, jitter))
    marks = np.empty(len(points), MARK)
    marks["clip"], marks["point"] = clip, points
    marks["radius"] = np.sqrt(_SIZE) * (_SHARE_OF_JITTER * jitter + _SHARE_OF_PACE * pace)
    return marks.compress(jitter > 0.01 * pace)
