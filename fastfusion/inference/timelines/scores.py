"""Predicted segments against true ones. docs/timelines.md defines each score."""

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fastfusion.inference.windows import Span

IOU = 0.5
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Labelled:
    """A recording from `start` to `end` seconds. Each list of spans is in order, without overlaps or idle time."""

    name: str
    subject: str
    start: float
    end: float
    truth: list[Span]
    predicted: list[Span]

    def scores(self) -> dict[str, Any]:
        return score_recordings([self])


def score_recordings(recordings: Sequence[Labelled]) -> dict[str, Any]:
    """Segments and time are counted over all the recordings together."""
    true, predicted, hits = Counter[Any](), Counter[Any](), Counter[Any]()
    seconds = wrong_seconds = 0.0
    for recording in recordings:
        true.update(span.label for span in recording.truth)
        predicted.update(span.label for span in recording.predicted)
        seconds += recording.end - recording.start
        wrong_seconds += sum(span.end - span.start for span in (*recording.truth, *recording.predicted))
        found, used = set(), set()
        for truth, guess, shared in _overlaps(recording.truth, recording.predicted):
            wrong_seconds -= shared * (2 if truth.label == guess.label else 1)
            iou = shared / (max(truth.end, guess.end) - min(truth.start, guess.start))
            if truth.label == guess.label and iou >= IOU - _ROUNDING and truth not in found and guess not in used:
                found.add(truth)
                used.add(guess)
                hits[truth.label] += 1
    return {
        "segment_f1": _share(2 * hits.total(), true.total() + predicted.total()),
        "segment_precision": _share(hits.total(), predicted.total()),
        "segment_recall": _share(hits.total(), true.total()),
        "frame_accuracy": min(1 - wrong_seconds / seconds, 1.0),
        "false_alarms_per_minute": (predicted.total() - hits.total()) * 60 / seconds,
        "segments": true.total(),
        "recordings": len(recordings),
        "minutes": seconds / 60,
        "by_class": {
            label: {"segment_f1": 2 * hits[label] / count, "segments": true[label]}
            for label, count in sorted((true + predicted).items())
        },
    }


def _overlaps(truth: list[Span], predicted: list[Span]) -> Iterator[tuple[Span, Span, float]]:
    """Each pair that shares some time, with how much."""
    for span in truth:
        first = bisect.bisect_right(predicted, span.start, key=lambda guess: guess.end)
        last = bisect.bisect_left(predicted, span.end, key=lambda guess: guess.start)
        for guess in predicted[first:last]:
            yield span, guess, min(span.end, guess.end) - max(span.start, guess.start)


def _share(part: int, whole: int) -> float:
    """Where there is nothing to find, or nothing was claimed, nothing is wrong."""
    return part / whole if whole else 1.0
