"""Labels with times, from a window that slides over a long recording or over frames as they arrive."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fastfusion.errors import InputError
from fastfusion.inference.predictor import CHUNK, Predictor, RawClip
from fastfusion.inference.timelines.live import LiveSegments
from fastfusion.inference.timelines.segmenter import segmenter_of
from fastfusion.inference.window_reader import WindowReader
from fastfusion.inference.windows import Length, Span, Tick, Timeline, join

_USUAL_THRESHOLD = 0.5


class SlidingWindow:
    """A run on clips gives a span for each window. A timeline run gives one for each action, and none for idle time.

    `window` and `stride` are seconds, such as "1.5s", or a number of frames (of samples, without a skeleton). The
    window defaults to the duration of the run's median training clip, the stride to a quarter of it, and `threshold` to
    0.5. A timeline run has its own of all three, and only its threshold can be changed. Its `delay`, given in the same
    way, is how long `push` waits after an action's end.

    `fps` is the rate of whatever has no clock: the recording, and the training clips if the run does not know their
    rate. It defaults to the run's rate, or to 30.

    Attributes:
        window, stride: in frames.
        delay: in seconds.
    """

    def __init__(
        self,
        predictor: Predictor,
        *,
        window: int | str | None = None,
        stride: int | str | None = None,
        fps: float | None = None,
        threshold: float | None = None,
        delay: int | str | None = None,
    ) -> None:
        if not ((fps is None or 0 < fps < math.inf) and 0 <= (threshold or 0) <= 1):
            raise InputError("fps must be above 0, and threshold between 0 and 1")
        self.predictor, self._reader = predictor, WindowReader(predictor, fps)
        self.notes: list[str] = []  # on the latest recording or live window
        self.fps, self.delay = self._reader.rates.fps, 0.0
        self._live: LiveSegments | None = None
        if self._reader.task.timeline:
            if window is not None or stride is not None:
                raise InputError("a timeline run keeps the window and the stride that it was trained with")
            segmenter = segmenter_of(self._reader, threshold)
            self._live = LiveSegments(segmenter, None if delay is None else Length.parse("delay", delay))
            self.threshold, self.delay = segmenter.plan.decoding["threshold"], self._live.delay
            self.window, self.stride = self._live.grid.window, round(self._live.grid.stride)
            return
        if delay is not None:
            raise InputError("delay applies only to a run that was trained with --timeline")
        self.threshold = _USUAL_THRESHOLD if threshold is None else threshold
        self._window = None if window is None else Length.parse("window", window)
        self._stride = None if stride is None else Length.parse("stride", stride)
        self.window, self.stride = (round(frames) for frames in self._lengths(self.fps, self._reader.rates.training))
        self._recent: deque[Tick] = deque(maxlen=self.window + self.stride)
        self._pushed = 0

    def scan(self, recording: RawClip) -> list[Span]:
        """The spans of a finished recording. A clip run's last window ends with it."""
        timeline = self._reader.read(recording)
        if self._live:
            spans, notes = self._live.segmenter.scan(timeline), self._reader.notes_on(timeline, [])
        else:
            spans, notes = self._scan_windows(timeline)
        self.predictor.notes = self.notes = notes
        return spans

    def push(self, frame: np.ndarray | Mapping[str, Any] | None) -> Span | None:
        """Takes the next frame, and returns a span each time that a window, or a timeline run's action, is complete.

        A frame is a skeleton [V,C] or [P,V,C] with each person in a steady place, or None if nobody is in view. With
        several modalities it is a mapping, whose "inertial" holds the samples [n,C] since the previous frame.
        A run without a skeleton takes a sample [C] or a packet [n,C]. Of several windows that a packet completes it
        gives the latest, and of several actions the first, while the others wait for the next call or for `take`.
        """
        ticks = self._reader.ticks(frame)
        if self._live:
            self._live.push(ticks)
            span = self._live.waiting.popleft() if self._live.waiting else None
        else:
            span = self._push_window(ticks)
        self.notes = self._reader.notes
        return span

    @property
    def current(self) -> Span | None:
        """For a timeline run, the action that seems to be going on. Later frames may change it."""
        return self._live.current if self._live else None

    def take(self) -> list[Span]:
        """A timeline run's complete actions that `push` has not yet returned."""
        waiting = self._live.waiting if self._live else deque()
        return [waiting.popleft() for _ in range(len(waiting))]

    def finish(self) -> list[Span]:
        """Ends the live recording, and gives a timeline run's remaining actions. The next frame begins a new one."""
        if self._live:
            self._live.finish()
        else:
            self._recent.clear()
            self._pushed = 0
        return self.take()

    def _scan_windows(self, timeline: Timeline) -> tuple[list[Span], list[str]]:
        if timeline.clock is None:
            windows = timeline.windows(self.window, self.stride)
        else:
            windows = timeline.windows(*self._lengths(timeline.rate, self._reader.rates.of_training(timeline)))
        spans, notes = [], []
        while chunk := list(itertools.islice(windows, CHUNK)):
            spans += self._spans(timeline, chunk)
            notes += self._reader.notes
        return spans, self._reader.notes_on(timeline, notes)

    def _push_window(self, ticks: list[Tick]) -> Span | None:
        self._recent.extend(ticks)
        self._pushed += len(ticks)
        late = (self._pushed - self.window) % self.stride  # frames since a window last ended
        if self._pushed < self.window or late >= len(ticks):
            return None
        timeline = join(list(self._recent)[-late - self.window :][: self.window], self._reader.rates)
        (span,), end = self._spans(timeline, [(0, self.window)]), self._pushed - late
        return replace(span, start=(end - self.window) / self.fps, end=end / self.fps)

    def _lengths(self, rate: float, training_rate: float) -> tuple[float, float]:
        """The window and the stride, in frames of a recording at `rate`."""
        typical = self._reader.task.facts["clip_lengths"][self._reader.main]
        if self._window is None:
            window, quarter = typical * rate / training_rate, max(typical // 4, 1) * rate / training_rate
        else:
            window = self._window.frames(rate)
            quarter = window / 4 if self._window.in_seconds else window // 4
        return max(window, 1), max(self._stride.frames(rate) if self._stride else quarter, 1)

    def _spans(self, timeline: Timeline, windows: list[tuple[float, float]]) -> list[Span]:
        clips = [self._reader.rates.as_in_training(timeline, timeline.cut(*window)) for window in windows]
        spans = []
        for (start, end), prediction in zip(windows, self._reader.predict(clips), strict=True):
            reason = prediction.reason
            if not reason and prediction.confidence < self.threshold:
                reason = f"the confidence is below {self.threshold:.0%}"
            label = None if reason else prediction.label
            spans.append(Span(timeline.seconds(start), timeline.seconds(end), label, prediction.confidence, reason))
        return spans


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
