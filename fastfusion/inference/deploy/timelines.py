"""The small predictor of a timeline run, which finds the actions in a whole recording."""

import math
from collections.abc import Iterable
from typing import Any

from fastfusion.data.formats.durations import check_clocks
from fastfusion.errors import InputError
from fastfusion.inference.deploy.runtime import Arrays, OnnxPredictor
from fastfusion.inference.predictor import Prediction
from fastfusion.inference.timelines.segmenter import Segmenter, plan_of
from fastfusion.inference.window_reader import judge_windows
from fastfusion.inference.windows import TIMED, Rates, Span, Timeline
from fastfusion.tasks.timeline import TimelinePlan


class OnnxSegmenter(OnnxPredictor):
    """Labels whole recordings as `fastfusion predict --sliding` does. Its `classes` are the states of the decoder."""

    def scan(
        self,
        recording: Arrays,
        times: Arrays | None = None,
        *,
        fps: float | None = None,
        threshold: float | None = None,
    ) -> list[Span]:
        """A span for each action, and none for idle time. A stretch that cannot be judged has a reason and no label.

        `fps` is the rate of a recording without `times`. It and `threshold` default to the run's.
        """
        segmenter, timeline = self.prepare("the recording", recording, times, fps, threshold)
        return segmenter.scan(timeline)

    def prepare(
        self,
        origin: str,
        recording: Arrays,
        times: Arrays | None,
        fps: float | None = None,
        threshold: float | None = None,
    ) -> tuple[Segmenter, Timeline]:
        if not ((fps is None or 0 < fps < math.inf) and 0 <= (threshold or 0) <= 1):
            raise InputError("fps must be above 0, and threshold between 0 and 1")
        tracks = {modality: part for own in self.read(origin, recording, times) for modality, part in own.items()}
        main = next(modality for modality in TIMED if modality in self.modalities)
        if main not in tracks:
            raise InputError(f"{origin}: needs its {main}")
        check_clocks(tracks.values())
        rates = Rates.of([member.format for member in self.members if main in member.samplers][-1], main, fps)
        needs = [member.modalities for member in self.members]

        def judge(windows: list[dict[str, Any]]) -> list[Prediction]:
            shares = ([{m: window[m] for m in own if m in window} for own in needs] for window in windows)
            predictions, self.notes = self.judge(shares, rates.training), []  # windows overlap, so counts would mislead
            return predictions

        plan = plan_of([TimelinePlan(**member["timeline"]) for member in self.plan["members"]], threshold)
        segmenter = Segmenter(plan, rates, lambda windows: judge_windows(windows, judge, needs, main))
        return segmenter, Timeline.of(tracks, main, rates.fps)

    def predict_many(self, clips: Iterable[Arrays], times: Iterable[Arrays | None] | None = None) -> list[Prediction]:
        raise InputError("this run was trained with --timeline; give whole recordings to `scan`")

    def result(self, origin: str, clip: Arrays, times: Arrays | None = None) -> dict[str, Any]:
        segmenter, timeline = self.prepare(origin, clip, times)
        return {"spans": list(map(vars, segmenter.scan(timeline)))}
