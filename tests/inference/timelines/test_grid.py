"""Where windows and segments lie in time, with a stand-in for the network that reads each window's middle frame."""

import numpy as np
import pytest

from fastfusion.data import Recording
from fastfusion.inference.timelines.live import LiveSegments
from fastfusion.inference.timelines.segmenter import Segmenter
from fastfusion.inference.window_reader import judge_windows
from fastfusion.inference.windows import Rates, Timeline
from fastfusion.tasks.timeline import TimelinePlan
from fastfusion.training import Prediction

RATE, WINDOW, STRIDE = 30, 33, 3
ACTIONS = [(0, 0.5), (3, 33), (33, 33.5), (33.5, 34), (44, 45)]  # seconds; the recording ends with the last
DECODING = {"shares": [0.25] * 4, "lengths": [5], "spreads": [0.5], "follows": [[0, 1], [0.5, 0.5]]}
DECODING |= {"evidence": 0.5, "switch_cost": 0, "idle_bonus": 0, "threshold": 0}


def poses(times):
    """Each coordinate is 1 + its frame's time."""
    return np.float32(np.broadcast_to(1 + times[None, :, None, None], (1, len(times), 2, 3)))


def judge(clips):
    predictions = []
    for clip in clips:
        times, state = clip["skeleton"].values[0, :, 0, 0] - 1, 0
        middle = np.nanmedian(times) + 1e-3
        for start, end in ACTIONS:
            if start <= middle < end:
                state = 1 + (middle >= start + 0.17) + (middle >= end - 0.17)
        predictions.append(Prediction("", dict(enumerate(np.eye(4)[state] * 0.96 + 0.01))))
    return predictions


def segmenter(fps=RATE):
    plan, rates = TimelinePlan(["a"], WINDOW, STRIDE, DECODING), Rates("skeleton", RATE, fps)
    return Segmenter(plan, rates, lambda clips: judge_windows(clips, judge, [["skeleton"]], "skeleton"))


def assert_found(spans, start=0):
    found = [(span.start - start, span.end - start) for span in spans if span.label]
    np.testing.assert_allclose(found, ACTIONS, atol=STRIDE / RATE + 1e-6)


@pytest.mark.parametrize("fps", [RATE, 25, 60])
def test_half_a_second_and_half_a_minute_are_found_at_any_rate_on_file_and_live(fps):
    values = poses(np.arange(45 * fps) / fps)
    spans = segmenter(fps).scan(Timeline.of({"skeleton": Recording("a", values)}, "skeleton", fps))
    assert_found(spans)
    live = LiveSegments(segmenter(fps), None)
    live.push([{"skeleton": frame} for frame in values.swapaxes(0, 1)])
    live.finish()
    assert list(live.waiting) == spans


def test_a_gap_in_the_clock_stays_a_gap():
    times = np.r_[0 : 36 * 20, 42 * 20 : 45 * 20] / 20
    timeline = Timeline.of({"skeleton": Recording("a", poses(times), times=times + 7)}, "skeleton", RATE)
    spans = segmenter().scan(timeline)
    assert_found(spans, start=7)
    assert [span.reason for span in spans if not span.label] == ["most frames show nobody"]
