"""A timeline run on frames as they arrive. It sees the same windows as in a finished recording, but decides sooner."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from fastfusion.errors import InputError
from fastfusion.inference.predictor import CHUNK
from fastfusion.inference.timelines.decoder import Decoder, Segment
from fastfusion.inference.timelines.grid import Grid, padded_window
from fastfusion.inference.timelines.segmenter import Segmenter, row_of
from fastfusion.inference.windows import Length, Span, Tick, join

USUAL_DELAY = 2  # windows
_MEMORY = 4096  # steps before the delay, within which late evidence can still reveal an action


class LiveSegments:
    """Reports an action once the best account so far has it end at least `delay` seconds ago. A report is final.

    Attributes:
        waiting: the spans that are decided, until someone takes them.
        current: the action in which the best account ends, if any.
    """

    def __init__(self, segmenter: Segmenter, delay: Length | None) -> None:
        plan, rates = segmenter.plan, segmenter.rates
        self.segmenter, self._fps = segmenter, rates.fps
        self.grid = grid = Grid.at_pace(plan.window, plan.stride, rates.fps / rates.training)
        frames = delay.frames(self._fps) if delay else USUAL_DELAY * grid.window
        # A step is judged once its window is complete, and an end shows only in the step after it.
        ahead = (grid.window - grid.stride) / 2
        if frames < (least := math.ceil(ahead + 2 * grid.stride)):
            raise InputError(f"delay must be at least {least} frames for this run ({least / self._fps:.2f} s)")
        self.delay, self._lag = frames / self._fps, (frames - ahead) / grid.stride - 1
        self.waiting: deque[Span] = deque()
        self._begin()

    def push(self, ticks: list[Tick]) -> None:
        clips: list[dict] = []
        for tick in ticks:
            self._recent.append(tick)
            self._pushed += 1
            while self.grid.around(self._decoder.steps + len(clips))[1] <= self._pushed:
                clips.append(self._clip(self._decoder.steps + len(clips)))
            if len(clips) >= CHUNK:
                self._advance(clips)
                clips = []
        if clips:
            self._advance(clips)

    def finish(self) -> None:
        grid = replace(self.grid, last=self._pushed)
        self._advance([self._clip(step) for step in range(self._decoder.steps, grid.steps)])
        self._report(self._decoder.segments(since=self._decided), grid)
        self._begin()

    def _begin(self) -> None:
        memory = _MEMORY + math.ceil(self._lag)
        self._decoder, self._reasons = Decoder(self.segmenter.plan.decoding, memory), deque[str | None](maxlen=memory)
        self._recent: deque[Tick] = deque(maxlen=self.grid.window)
        self._pushed, self._decided = 0, 0.0  # frames, and steps
        self.current: Span | None = None

    def _clip(self, step: int) -> dict:
        start, end = self.grid.around(step)
        ticks = list(self._recent)[max(int(start) - self._pushed + len(self._recent), 0) :]
        first, rates = self._pushed - len(ticks), self.segmenter.rates
        return padded_window(join(ticks, rates), rates, start - first, end - first, 0, len(ticks))

    def _advance(self, clips: list[dict]) -> None:
        """Decides after each step, so that the result does not depend on the size of the packets."""
        for prediction in self.segmenter.predict(clips):
            self._decoder.push(row_of(prediction))
            self._reasons.append(prediction.reason)
            *closed, last = self._decoder.segments(ended=False, since=self._decided)
            self._report([segment for segment in closed if segment.end <= self._decoder.steps - self._lag], self.grid)
            self.current = self.segmenter.span(*self._undecided(last, self.grid))

    def _report(self, segments: list[Segment], grid: Grid) -> None:
        for segment in segments:
            # The account may have changed since the last report. What lies mostly before that one's end is dropped.
            if segment.start + segment.end > 2 * self._decided and (
                spans := self.segmenter.spans(*self._undecided(segment, grid))
            ):
                self.waiting.extend(spans)
                self._decided = segment.end

    def _undecided(
        self, segment: Segment, grid: Grid
    ) -> tuple[Segment, Grid, Callable[[float], float], list[str | None]]:
        """What the segmenter needs to make spans of the segment's part that is not yet reported."""
        forgotten = self._decoder.steps - len(self._reasons)
        start, end = (max(round(step) - forgotten, 0) for step in (segment.start, segment.end))
        segment = segment._replace(start=max(segment.start, self._decided))
        return segment, grid, lambda frame: frame / self._fps, list(self._reasons)[start:end]
