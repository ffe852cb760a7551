import numpy as np
import pytest

from fastfusion.errors import InputError
from fastfusion.inference.classifier import Classifier
from fastfusion.training import Predictor, SlidingWindow, Span, merge_spans
from tests.tiny_runs import skeleton_files

WINDOW = 40


@pytest.fixture(scope="module")
def predictor(trained):
    return Predictor(trained)


@pytest.fixture(scope="module")
def parts(clips):
    """Three actions and, before the last, a stretch with nobody in view."""
    actions = [np.load(file).reshape(-1, 20, 3) for file in skeleton_files(clips)[::12]]
    actions = [clip[np.linspace(0, len(clip) - 1, WINDOW).astype(int)] for clip in actions]
    return [*actions[:2], np.full_like(actions[0], np.nan), actions[2]]


def test_each_window_gets_its_clips_label_and_times(predictor, parts, tmp_path):
    np.save(tmp_path / "long.npy", np.concatenate(parts))
    spans = SlidingWindow(predictor, window=WINDOW, stride=WINDOW, fps=20, threshold=0).scan(tmp_path / "long.npy")
    first, second, third = (predictor.predict(parts[index]).label for index in (0, 1, 3))
    assert [(s.start, s.end, s.label) for s in spans] == [(0, 2, first), (2, 4, second), (4, 6, None), (6, 8, third)]


def test_live_frames_give_the_spans_of_the_recording(predictor, parts):
    recording, slider = np.concatenate(parts), SlidingWindow(predictor, window=WINDOW, stride=10, threshold=0.3)
    buffer, live = np.empty_like(recording[0]), []
    for frame in recording:
        buffer[:] = frame  # as a camera reuses its buffer
        if span := slider.push(None if np.isnan(frame).all() else buffer):
            live.append(span)
    scanned = slider.scan(recording)
    assert [(s.start, s.end, s.label) for s in live] == [(s.start, s.end, s.label) for s in scanned]
    assert [s.confidence for s in live] == pytest.approx([s.confidence for s in scanned], abs=1e-4)
    assert len(live) == 13


def test_no_label_is_given_below_the_threshold(predictor, parts):
    recording = np.concatenate(parts[:2])
    threshold = np.median([span.confidence for span in SlidingWindow(predictor, window=30, stride=5).scan(recording)])
    spans = SlidingWindow(predictor, window=30, stride=5, threshold=threshold).scan(recording)
    assert [span.label is None for span in spans] == [span.confidence < threshold for span in spans]
    assert 0 < sum(span.label is None for span in spans) < len(spans)


def test_the_windows_cover_a_recording_of_any_length(predictor, parts):
    slider = SlidingWindow(predictor, window=30, stride=8, fps=1)
    assert [(span.start, span.end) for span in slider.scan(parts[0])] == [(0, 30), (8, 38), (10, 40)]
    assert [(span.start, span.end) for span in slider.scan(parts[0][:7])] == [(0, 7)]


def test_a_glimpse_of_a_body_does_not_label_a_window(predictor, parts):
    slider = SlidingWindow(predictor, window=12, threshold=0)
    assert [slider.push(frame) for frame in [parts[0][0]] + [None] * 11][-1].label is None


def test_a_wrong_frame_is_refused_at_once(predictor):
    with pytest.raises(InputError, match=r"\(20, 3\)"):
        SlidingWindow(predictor).push(np.ones((17, 3)))


def test_merged_spans_join_what_agrees_and_never_overlap():
    labels = ["a", "a", "b", None, "b", None, None, None, "b"]
    spans = [Span(start, start + 3, label, 0.5 + start / 100) for start, label in enumerate(labels)]
    assert merge_spans(spans) == [Span(0, 3, "a", 0.51), Span(3, 7, "b", 0.54), Span(8, 11, "b", 0.58)]


def test_the_model_sees_the_windows_and_never_the_whole_recording(predictor, parts, monkeypatch):
    lengths, feed = [], Classifier.feed
    monkeypatch.setattr(Classifier, "feed", lambda *given: lengths.extend(given[1].skeleton.frames) or feed(*given))
    SlidingWindow(predictor, window=WINDOW, stride=WINDOW).scan(np.concatenate(parts[:2]))
    assert lengths == [WINDOW, WINDOW]
