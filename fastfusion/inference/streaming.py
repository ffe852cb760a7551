"""Labels with times, from a window that slides over a long recording or over frames as they arrive."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastfusion import data
from fastfusion.data.cleaning.timing import SAME_RATE
from fastfusion.data.formats.durations import check_durations
from fastfusion.data.loading.single import read_raw
from fastfusion.errors import InputError
from fastfusion.inference.predictor import CHUNK, NOBODY, Prediction, Predictor, RawClip
from fastfusion.inference.windows import Length, Timeline, at_rate

USUAL_FPS = 30.0
_TIMED = ("skeleton", "inertial")  # the first that a run reads sets the time


@dataclass(frozen=True)
class Span:
    """Seconds on the file's clock, or else from the first frame. Where `label` is None, `reason` says why."""

    start: float
    end: float
    label: str | None
    confidence: float
    reason: str | None = None


class SlidingWindow:
    """`window` and `stride` are seconds, such as "1.5s", or a number of frames (of samples, without a skeleton).

    The window defaults to the duration of the run's median training clip, and the stride to a quarter of it. `fps` is
    the rate of whatever has no clock: the recording, and the training clips if the run does not know their rate. It
    defaults to the run's rate, or to 30.
    """

    def __init__(
        self,
        predictor: Predictor,
        *,
        window: int | str | None = None,
        stride: int | str | None = None,
        fps: float | None = None,
        threshold: float = 0.5,
    ) -> None:
        if not ((fps is None or 0 < fps < math.inf) and 0 <= threshold <= 1):
            raise InputError("fps must be above 0, and threshold between 0 and 1")
        self.predictor, self.threshold = predictor, threshold
        self.notes: list[str] = []  # on the latest recording or live window
        self._tasks = {modality: task for task in predictor.tasks for modality in task.modalities}
        self._main = next((modality for modality in _TIMED if modality in self._tasks), "")
        if not self._main:
            raise InputError("a sliding window needs a run that reads skeletons or inertial data")
        if len({task.format.inertial_rate for task in predictor.tasks if "inertial" in task.modalities}) > 1:
            raise InputError("a sliding window needs runs that have the same data.inertial_rate")
        self._window = None if window is None else Length.parse("window", window)
        self._stride = None if stride is None else Length.parse("stride", stride)
        form, self._given_fps = self._tasks[self._main].format, fps
        if self._main == "skeleton":
            self._known_rate, usual_rate = form.frame_rate, form.frame_rate or USUAL_FPS
        else:
            self._known_rate, usual_rate = form.inertial_rate if form.inertial_clock else None, form.inertial_rate
        self.fps = fps or usual_rate
        self._training_rate = self._known_rate or self.fps
        self.window, self.stride = (round(frames) for frames in self._lengths(self.fps, self._training_rate))
        self._recent: deque[dict[str, np.ndarray]] = deque(maxlen=self.window + self.stride)
        self._pushed = 0

    def scan(self, recording: RawClip) -> list[Span]:
        """A span for each window. The last one ends with the recording."""
        given = self.predictor.by_modality(recording)
        tracks = {m: getattr(read_raw({m: part}, self._tasks[m].format), m) for m, part in given.items()}
        if self._main not in tracks:
            raise InputError(f"a sliding window needs the recording's {self._main}")
        check_durations(data.RawClip(**tracks))
        timeline = Timeline.of(tracks, self._main, self.fps)
        if timeline.clock is None:
            windows = timeline.windows(self.window, self.stride)
        else:  # a sensor file with a clock has been read at the run's rate
            training_rate = self._training_rate if self._main == "skeleton" else timeline.rate
            windows = timeline.windows(*self._lengths(timeline.rate, training_rate))
        spans, notes = [], []
        while chunk := list(itertools.islice(windows, CHUNK)):
            spans += self._spans(timeline, chunk)
            notes += self.notes
        # Windows overlap, so only the whole recording counts each mended value once.
        with contextlib.suppress(InputError):
            self.predictor.judge([tracks], self._training_rate)
            notes = self.predictor.notes
        self.predictor.notes = self.notes = list(dict.fromkeys([*notes, *self._clock_notes(timeline)]))
        return spans

    def push(self, frame: np.ndarray | Mapping[str, Any] | None) -> Span | None:
        """Takes the next frame, and returns a span each time that a window is complete.

        A frame is a skeleton [V,C] or [P,V,C] with each person in a steady place, or None if nobody is in view. With
        several modalities it is a mapping, whose "inertial" holds the samples [n,C] since the previous frame.
        A run without a skeleton takes a sample [C] or a packet [n,C], and gives the latest window that is complete.
        """
        given = self.predictor.by_modality(frame if isinstance(frame, Mapping) else {self._main: frame})
        parts = {m: self._copy(m, part) for m, part in given.items() if part is not None and np.size(part)}
        frames = [parts]
        if self._main == "inertial" and given.get("inertial") is not None:
            frames = [{"inertial": sample[None]} for sample in parts.get("inertial", ())]
        self._recent.extend(frames)
        self._pushed += len(frames)
        late = (self._pushed - self.window) % self.stride  # frames since a window last ended
        if self._pushed < self.window or late >= len(frames):
            return None
        recent = list(self._recent)[-late - self.window :][: self.window]
        tracks = {m: _joined([tick.get(m) for tick in recent], m, self._main) for m in _TIMED}
        timeline = Timeline({m: t for m, t in tracks.items() if t}, self._main, self.fps, np.arange(self.window), None)
        (span,), end = self._spans(timeline, [(0, self.window)]), self._pushed - late
        return replace(span, start=(end - self.window) / self.fps, end=end / self.fps)

    def _lengths(self, rate: float, training_rate: float) -> tuple[float, float]:
        """The window and the stride, in frames of a recording at `rate`."""
        typical = self._tasks[self._main].facts["clip_lengths"][self._main]
        if self._window is None:
            window, quarter = typical * rate / training_rate, max(typical // 4, 1) * rate / training_rate
        else:
            window = self._window.frames(rate)
            quarter = window / 4 if self._window.in_seconds else window // 4
        return max(window, 1), max(self._stride.frames(rate) if self._stride else quarter, 1)

    def _clock_notes(self, timeline: Timeline) -> Iterable[str]:
        if timeline.clock is None or math.isclose(timeline.rate, self.fps, rel_tol=SAME_RATE):
            return
        if self._main == "skeleton" and not self._known_rate:
            yield (
                f"The recording has {timeline.rate:g} frames a second. The run does not know its training clips' "
                f"rate, and takes it to be {self.fps:g}; if it was another, give that as fps."
            )
        elif self._given_fps:
            yield "The recording has a clock of its own, so fps does not apply."

    def _copy(self, modality: str, part: Any) -> np.ndarray:
        """Cameras reuse their buffers, and a wrong frame is refused now instead of spoiling a whole window."""
        if modality not in _TIMED:
            raise InputError(f"live frames can be {' or '.join(_TIMED)}, not {modality}")
        form = self._tasks[modality].format
        expected = (form.body.joints, len(form.channels)) if modality == "skeleton" else (form.inertial_channels,)
        array = np.array(part, dtype=np.float32, ndmin=1 + len(expected))
        if array.shape[1:] != expected:
            raise InputError(f"a {modality} frame must end in the shape {expected}, not {np.shape(part)}")
        return array

    def _spans(self, timeline: Timeline, windows: list[tuple[float, float]]) -> list[Span]:
        clips = [timeline.cut(*window) for window in windows]
        for clip in clips:
            if self._main in clip and timeline.clock is None and self.fps != self._training_rate:
                clip[self._main] = at_rate(self._main, clip[self._main], self.fps, self._training_rate)
        predictions = self._predict(clips)
        self.notes = self.predictor.notes
        # Where cleaning finds nobody, the other modalities may still tell.
        for row in (row for row, prediction in enumerate(predictions) if prediction.reason == NOBODY):
            (predictions[row],) = self._predict([{m: part for m, part in clips[row].items() if m != "skeleton"}])
        spans = []
        for (start, end), prediction in zip(windows, predictions, strict=True):
            reason = prediction.reason
            if not reason and prediction.confidence < self.threshold:
                reason = f"the confidence is below {self.threshold:.0%}"
            label = None if reason else prediction.label
            spans.append(Span(timeline.seconds(start), timeline.seconds(end), label, prediction.confidence, reason))
        return spans

    def _predict(self, clips: list[dict[str, Any]]) -> list[Prediction]:
        usable = [all(clip.keys() & task.modalities for task in self.predictor.tasks) for clip in clips]
        judged = iter(self.predictor.judge(list(itertools.compress(clips, usable)), self._training_rate))
        empty = "most frames show nobody" if self._main == "skeleton" else "most samples are missing"
        return [next(judged) if is_usable else Prediction(None, {}, empty) for is_usable in usable]


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Labelled spans that do not overlap: windows that touch are joined if they agree, and meet halfway if not."""
    merged: list[Span] = []
    for span in (span for span in spans if span.label is not None):
        if not merged or merged[-1].end < span.start:
            merged.append(span)
        elif merged[-1].label == span.label:
            merged[-1] = replace(merged[-1], end=span.end, confidence=max(merged[-1].confidence, span.confidence))
        else:
            border = (span.start + merged[-1].end) / 2
            merged[-1:] = replace(merged[-1], end=border), replace(span, start=border)
    return merged


def _joined(parts: list[np.ndarray | None], modality: str, main: str) -> data.Recording | None:
    """The live frames of one modality, with NaN where the main one had none."""
    if not (present := [part for part in parts if part is not None]):
        return None
    if modality == "inertial":
        lost = np.full_like(present[0][: int(modality == main)], np.nan)
        values = np.concatenate([lost if part is None else part for part in parts])[None, :, None]
    else:
        values = np.full((max(map(len, present)), len(parts), *present[0].shape[1:]), np.nan, dtype=np.float32)
        for frame, persons in enumerate(parts):
            if persons is not None:
                values[: len(persons), frame] = persons
    return data.Recording("the live frames", values)
