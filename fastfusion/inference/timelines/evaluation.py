"""Scores a timeline run on whole recordings."""

from dataclasses import dataclass
from typing import Any

from fastfusion.inference.classifier import without_label
from fastfusion.inference.predictor import Predictor
from fastfusion.inference.timelines.scores import Labelled, score_recordings
from fastfusion.inference.timelines.segmenter import segmenter_of
from fastfusion.inference.timelines.truth import read_truth
from fastfusion.inference.window_reader import WindowReader
from fastfusion.runs.selection import Selection
from fastfusion.runtime.distributed import World

__all__ = ["Labelled", "TimelineEvaluation", "evaluate_timelines", "score_recordings"]


@dataclass(frozen=True)
class TimelineEvaluation:
    classes: tuple[str, ...]
    recordings: list[Labelled]
    notes: list[str]

    def scores(self) -> dict[str, Any]:
        return score_recordings(self.recordings)

    def predictions(self) -> list[dict[str, Any]]:
        return [
            {
                "recording": recording.name,
                "subject": recording.subject or None,
                "start": recording.start,
                "end": recording.end,
                "truth": [{"start": s.start, "end": s.end, "label": s.label} for s in recording.truth],
                "segments": [
                    {"start": s.start, "end": s.end, "label": s.label, "confidence": s.confidence}
                    for s in recording.predicted
                ],
            }
            for recording in self.recordings
        ]


def evaluate_timelines(predictor: Predictor, selection: Selection, world: World) -> TimelineEvaluation:
    """On the recordings around the selected clips, which the processes share."""
    reader = WindowReader(predictor, None)
    segmenter = segmenter_of(reader)
    actions = segmenter.plan.actions
    modalities = [modality for modality in predictor.modalities if modality in selection.dataset.modalities]
    truths = read_truth(
        reader.task.recipe, selection.dataset, selection.clips, actions, [reader.main, *modalities], reader.rates.fps
    )
    own = {}
    for row in range(world.rank, len(truths), world.size):
        steps = segmenter.steps(truths[row].timeline, truths[row].first, truths[row].last)
        own[row] = truths[row].against(segmenter.actions(steps), actions), steps.reasons
    results = [result for _, result in sorted(item for part in world.gather(own) for item in part.items())]
    notes = list(selection.notes)
    reasons = [reason for _, of_recording in results for reason in of_recording]
    if 100 * sum(map(bool, reasons)) > len(reasons):  # single windows do not cost a segment its label
        notes += [str(without_label(reasons, "window")), "The scores count such a window by its likeliest state."]
    if not reader.rates.known and any(truth.timeline.clock is None for truth in truths):
        key = "frame_rate" if reader.main == "skeleton" else "inertial_rate"
        notes.append(f"Times assume {reader.rates.fps:g} frames a second, which data.{key} sets in training.")
    return TimelineEvaluation(tuple(actions), [labelled for labelled, _ in results], notes)
