import numpy as np
import pytest

from fastfusion.inference.timelines.scores import Labelled, score_recordings
from fastfusion.training import Span


def recording(truth, predicted, seconds=60):
    return Labelled("a", "", 0, seconds, *([Span(*row, 1.0) for row in rows] for rows in (truth, predicted)))


def test_a_true_segment_is_found_once_by_one_of_its_label_that_shares_half_of_their_time():
    truth = [(0, 10, "a"), (10, 20, "a"), (20, 30, "b"), (40, 50, "b")]
    predicted = [(0, 5, "a"), (5, 10, "a"), (10, 14.9, "a"), (20, 30, "a"), (38, 50, "b"), (55, 56, "c")]
    scores = recording(truth, predicted).scores()
    assert (scores["segment_precision"], scores["segment_recall"], scores["segment_f1"]) == (2 / 6, 2 / 4, 4 / 10)
    assert scores["false_alarms_per_minute"] == 4
    assert scores["frame_accuracy"] == pytest.approx(1 - (5.1 + 10 + 2 + 1) / 60)
    assert {name: own["segment_f1"] for name, own in scores["by_class"].items()} == {"a": 1 / 3, "b": 2 / 3, "c": 0}


def test_recordings_are_pooled_and_not_averaged():
    found = recording([(0, 1, "a"), (2, 3, "a"), (4, 5, "a")], [(0, 1, "a"), (2, 3, "a"), (4, 5, "a")], 90)
    scores = score_recordings([found, recording([(0, 1, "a")], [(5, 6, "a")], 30)])
    assert (scores["segment_f1"], scores["false_alarms_per_minute"], scores["minutes"]) == (0.75, 0.5, 2)


@pytest.mark.parametrize("seed", range(5))
def test_frame_accuracy_is_the_share_of_frames_that_agree(seed):
    random, sides, frames = np.random.default_rng(seed), [], np.zeros((2, 60))
    for side in frames:
        edges, labels = np.sort(random.choice(61, 12, replace=False)), random.integers(0, 3, 11)
        sides.append([(a, b, str(label)) for a, b, label in zip(edges, edges[1:], labels, strict=False) if label])
        for start, end, label in sides[-1]:
            side[start:end] = int(label)
    assert recording(*sides).scores()["frame_accuracy"] == pytest.approx((frames[0] == frames[1]).mean())
