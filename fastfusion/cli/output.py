"""How commands print their results."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from fastfusion.files import counted, printable

_SCORES = {"top1": "top-1", "top5": "top-5", "macro_f1": "macro-F1", "segment_f1": "segment F1"}
_SCORES |= {"frame_accuracy": "frames right"}


def say(line: str) -> None:
    _print_once(printable(line))


def say_json(value: Any) -> None:
    _print_once(json.dumps(value, indent=2))


def score_lines(title: str, scores: Mapping[str, Any]) -> Iterator[str]:
    deviation = scores.get("deviation")
    figures = [
        f"{name} {scores[key]:.1%}" + (f" ± {100 * deviation[key]:.1f}" if deviation else "")
        for key, name in _SCORES.items()
        if key in scores
    ]
    if (alarms := scores.get("false_alarms_per_minute")) is not None:
        spread = f" ± {deviation['false_alarms_per_minute']:.2f}" if deviation else ""
        figures.append(f"{alarms:.2f}{spread} false alarms a minute")
    clips = f" on {counted(scores['clips'], 'clip')}" if "clips" in scores else ""
    if "top1_low" in scores:
        clips += f" (95% interval of top-1: {scores['top1_low']:.1%} to {scores['top1_high']:.1%})"
    if "recordings" in scores:
        clips = f" on {counted(scores['segments'], 'segment')} in {counted(scores['recordings'], 'recording')}"
    yield f"{title}: {', '.join(figures)}{clips}"
    if "without_duplicates" in scores:
        yield from score_lines("  without copies of training clips", scores["without_duplicates"])
    for name, part in (scores.get("ablations", {}) | scores.get("streams", {})).items():
        yield from (f"  {line}" for line in score_lines(name, part))


def _print_once(text: str) -> None:
    """Under `torchrun` every process has the same result."""
    if os.environ.get("RANK", "0") == "0":
        print(text)
