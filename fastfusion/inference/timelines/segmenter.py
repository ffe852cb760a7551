"""A timeline run on a finished recording: the network on each step's window, and then the decoder."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastfusion.errors import InputError
from fastfusion.inference.predictor import CHUNK, Prediction
from fastfusion.inference.timelines.decoder import IDLE, Segment, decode
from fastfusion.inference.timelines.grid import Grid
from fastfusion.inference.window_reader import WindowReader
from fastfusion.inference.windows import Rates, Span, Timeline
from fastfusion.tasks.timeline import TimelinePlan


@dataclass(frozen=True)
class Steps:
    """What the network made of a recording.

    Attributes:
        probabilities: [steps, states], with NaN where too little was recorded.
        reasons: for each step, why the run cannot judge its window.
    """

    grid: Grid
    seconds: Callable[[float], float]
    probabilities: np.ndarray
    reasons: list[str | None]


@dataclass(frozen=True)
class Segmenter:
    """`predict` judges windows. It is passed in, so that an exported predictor can use this class as it is."""

    plan: TimelinePlan
    rates: Rates
    predict: Callable[[list[dict[str, Any]]], list[Prediction]]

    def scan(self, timeline: Timeline) -> list[Span]:
        """A stretch that the run cannot judge is a span with a reason and no label."""
        steps = self.steps(timeline, 0, timeline.length)
        spans = []
        for segment in decode(steps.probabilities, self.plan.decoding):
            reasons = steps.reasons[round(segment.start) : round(segment.end)]
            spans += self.spans(segment, steps.grid, steps.seconds, reasons)
        return spans

    def steps(self, timeline: Timeline, first: float, last: float) -> Steps:
        grid = Grid.at_pace(self.plan.window, self.plan.stride, self.rates.pace(timeline), first, last)
        probabilities = np.full((grid.steps, len(self.plan.decoding["shares"])), np.nan)
        reasons: list[str | None] = []
        for start in range(0, grid.steps, CHUNK):
            chunk = range(start, min(start + CHUNK, grid.steps))
            predictions = self.predict([grid.clip(timeline, self.rates, step) for step in chunk])
            for step, prediction in zip(chunk, predictions, strict=True):
                probabilities[step] = row_of(prediction)
                reasons.append(prediction.reason)
        return Steps(grid, timeline.seconds, probabilities, reasons)

    def actions(self, steps: Steps, decoding: dict[str, Any] | None = None) -> list[Span]:
        """The spans by the likeliest states, even of windows that are unlike the training data."""
        segments = decode(steps.probabilities, decoding or self.plan.decoding)
        return list(filter(None, (self.span(segment, steps.grid, steps.seconds, ()) for segment in segments)))

    def spans(
        self, segment: Segment, grid: Grid, seconds: Callable[[float], float], reasons: Sequence[str | None]
    ) -> list[Span]:
        """The segment's span, or else each stretch of its idle time that could not be judged for a window or more.

        `reasons` are those of its last steps.
        """
        if span := self.span(segment, grid, seconds, reasons):
            return [span]
        found, end = [], round(segment.end) - len(reasons)
        for is_doubted, group in itertools.groupby(reasons, bool):
            own = list(group)
            start, end = end, end + len(own)
            if is_doubted and len(own) * grid.stride >= grid.window:
                stretch = segment._replace(start=max(start, segment.start), end=min(end, segment.end))
                found.append(self.span(stretch, grid, seconds, own))
        return list(filter(None, found))

    def span(
        self, segment: Segment, grid: Grid, seconds: Callable[[float], float], reasons: Sequence[str | None]
    ) -> Span | None:
        """None for idle time. `reasons` are those of the segment's steps, of which most must have none."""
        start, end = (seconds(grid.position(step)) for step in (segment.start, segment.end))
        doubts = Counter(filter(None, reasons))
        if end > start and 2 * doubts.total() > len(reasons):
            return Span(start, end, None, 0.0, doubts.most_common(1)[0][0])
        if end <= start or segment.action == IDLE:
            return None
        return Span(start, end, self.plan.actions[segment.action], segment.confidence)


def row_of(prediction: Prediction) -> np.ndarray:
    """The probabilities of the states, or NaN for a window with too little in it."""
    return np.array([*prediction.probabilities.values()] or [np.nan])


def segmenter_of(reader: WindowReader, threshold: float | None = None) -> Segmenter:
    plans = [task.timeline for task in reader.predictor.tasks if task.timeline]
    return Segmenter(plan_of(plans, threshold), reader.rates, reader.predict)


def plan_of(plans: Sequence[TimelinePlan], threshold: float | None = None) -> TimelinePlan:
    """An ensemble decodes as its first run does."""
    if len({(plan.window, plan.stride) for plan in plans}) > 1:
        raise InputError("an ensemble of timeline runs needs the same timeline.window and timeline.stride in each")
    return replace(plans[0], decoding=plans[0].decoding | ({} if threshold is None else {"threshold": threshold}))
