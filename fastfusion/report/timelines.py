"""What the report says of scored recordings: true against predicted segments, and scores by subject."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastfusion.data.core.catalogue import natural_order
from fastfusion.inference.timelines.evaluation import TimelineEvaluation
from fastfusion.inference.timelines.scores import Labelled, score_recordings
from fastfusion.inference.windows import Span

MAX_RECORDINGS = 12
MAX_LINES = 72  # of all the recordings together
SEGMENTS_IN_A_LINE = 20  # of the usual length, side by side
_TICKS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600)  # seconds
_MOST_TICKS = 12


class Box(NamedTuple):
    """The part of a span that lies in one line. `left` and `width` are shares of the line."""

    span: Span
    left: float
    width: float
    colour: str


def timeline_sections(evaluation: TimelineEvaluation) -> dict[str, Any]:
    ranked = sorted(evaluation.recordings, key=lambda recording: recording.scores()["segment_f1"])
    shown = np.linspace(0, len(ranked) - 1, min(len(ranked), MAX_RECORDINGS)).round().astype(int)
    by_subject = defaultdict(list)
    for recording in ranked:
        by_subject[recording.subject].append(recording)
    names = sorted(by_subject, key=natural_order) if any(by_subject) else []
    subjects = [{"name": name, **score_recordings(by_subject[name])} for name in names]
    colours = {name: _colour(number) for number, name in enumerate(evaluation.classes)}
    actions = [{"name": name, **scores} for name, scores in evaluation.scores()["by_class"].items()]
    return {
        "subjects": sorted(subjects, key=lambda row: row["segment_f1"]),
        "actions": sorted(actions, key=lambda row: row["segment_f1"]),
        "colours": colours,
        "recordings": [_drawn(ranked[place], colours, MAX_LINES // len(shown)) for place in shown],
        "recording_count": len(ranked),
    }


def clock(seconds: float, decimals: int = 0) -> str:
    minutes, rest = divmod(round(abs(seconds), decimals), 60)
    return f"{'-' if seconds < 0 else ''}{minutes:.0f}:{rest:0{2 + bool(decimals) + decimals}.{decimals}f}"


def _drawn(recording: Labelled, colours: dict[str, str], most_lines: int) -> dict[str, Any]:
    """A long recording is broken into lines, so that its usual segment is wide enough to see."""
    duration = recording.end - recording.start
    usual = statistics.median([span.end - span.start for span in recording.truth or recording.predicted] or [duration])
    count = int(np.clip(math.ceil(duration / (SEGMENTS_IN_A_LINE * usual)), 1, most_lines))
    length = duration / count
    step = next((step for step in _TICKS if length <= _MOST_TICKS * step), length)
    lines = []
    for start in recording.start + length * np.arange(count):
        ticks = step * np.arange(math.ceil(start / step), (start + 0.97 * length) / step)
        lines.append(
            {
                "true": _boxes(recording.truth, start, length, colours),
                "predicted": _boxes(recording.predicted, start, length, colours),
                "ticks": [(tick, (tick - start) / length) for tick in ticks],
            }
        )
    return {"name": recording.name, "subject": recording.subject, "lines": lines, **recording.scores()}


def _boxes(spans: Sequence[Span], start: float, length: float, colours: dict[str, str]) -> list[Box]:
    edges = ((span, max((span.start - start) / length, 0), min((span.end - start) / length, 1)) for span in spans)
    return [Box(span, left, right - left, colours[str(span.label)]) for span, left, right in edges if right > left]


def _colour(number: int) -> str:
    """Light enough for black text. Steps of the golden angle keep any number of hues apart."""
    return f"hsl({(210 + 137.5 * number) % 360:.0f} 65% {(72, 60, 83)[number % 3]}%)"
