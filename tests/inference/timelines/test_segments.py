import json

import numpy as np
import pytest
from typer.testing import CliRunner

from fastfusion import training
from fastfusion.cli import app
from fastfusion.errors import InputError
from fastfusion.inference.classifier import Classifier
from tests.timelines import RATE, performance

SAMPLES, SPANS = performance(9)


@pytest.fixture(scope="module")
def predictor(timeline_run):
    return training.Predictor(timeline_run, device="cpu")


def assert_found(spans, expected=SPANS, start=0):
    assert [span.label for span in spans] == [label for label, *_ in expected]
    found = np.array([(span.start, span.end) for span in spans]) - start
    np.testing.assert_allclose(found * RATE, [bounds for _, *bounds in expected], atol=3.01)


def times(spans):
    return [(span.start, span.end, span.label) for span in spans]


def test_short_long_and_repeated_actions_are_found_to_within_three_frames(predictor):
    assert_found(training.SlidingWindow(predictor).scan(SAMPLES))


def test_idle_time_has_no_span(predictor):
    assert training.SlidingWindow(predictor).scan(SAMPLES[: SPANS[0][1] - 5]) == []


def test_a_file_with_another_rate_and_its_own_clock_gives_the_same_segments(predictor, tmp_path):
    moments = np.arange(2 * len(SAMPLES) - 1) / 2
    columns = [np.interp(moments, np.arange(len(SAMPLES)), channel) for channel in SAMPLES.T]
    np.savetxt(
        tmp_path / "a.csv", np.stack([5 + moments / RATE, *columns], 1), "%.4f", ",", header="time,x,y,z", comments=""
    )
    assert_found(training.SlidingWindow(predictor).scan(tmp_path / "a.csv"), start=5)


def test_a_stretch_that_was_not_recorded_has_a_reason_and_no_label(predictor):
    lost = np.concatenate([np.full((60, 3), np.nan), SAMPLES])
    first, *others = training.SlidingWindow(predictor).scan(lost)
    assert (first.label, first.reason, first.start) == (None, "most samples are missing", 0)
    assert_found(others, start=60 / RATE)


def test_a_gap_does_not_vanish_in_the_idle_time_around_it(predictor):
    rest = np.tile(SAMPLES[: SPANS[0][1] - 5], (4, 1))
    recording, window = np.concatenate([rest, np.full((60, 3), np.nan), rest]), training.SlidingWindow(predictor)
    (gap,) = window.scan(recording)
    assert (gap.label, gap.reason) == (None, "most samples are missing")
    np.testing.assert_allclose([gap.start * RATE, gap.end * RATE], [len(rest), len(rest) + 60], atol=3.01)
    assert [*filter(None, [window.push(recording)]), *window.finish()] == [gap]


def test_a_recording_in_another_unit_gets_no_labels(predictor):
    spans = training.SlidingWindow(predictor).scan(1000 * SAMPLES)
    assert {span.label for span in spans} == {None}
    assert "another unit" in spans[0].reason


@pytest.mark.parametrize("packet", [1, 7, 1000])
def test_live_frames_give_the_segments_of_the_finished_recording(predictor, packet):
    window, live = training.SlidingWindow(predictor), []
    for start in range(0, len(SAMPLES), packet):
        live += filter(None, [window.push(SAMPLES[start : start + packet]), *window.take()])
    assert times(live + window.finish()) == times(window.scan(SAMPLES))


def test_a_live_action_is_current_while_it_lasts_and_is_reported_after_the_delay(predictor):
    window, waits = training.SlidingWindow(predictor, delay="1s"), []
    for frames, sample in enumerate(SAMPLES[: SPANS[2][2] + 25], 1):
        if span := window.push(sample):
            waits.append(frames / RATE - span.end)
        if frames == SPANS[1][1] + 100:
            assert window.current.label == "shake"
    assert len(waits) == 3
    assert all(window.delay - window.stride / RATE - 0.03 <= wait <= window.delay + 0.03 for wait in waits)


def test_finish_gives_the_action_that_was_cut_off_and_begins_a_new_recording(predictor):
    window, samples = training.SlidingWindow(predictor), SAMPLES[: SPANS[1][2] - 20]
    for _ in range(2):
        assert_found([window.push(samples), *window.finish()], [SPANS[0], ("shake", SPANS[1][1], len(samples))])


def test_the_network_sees_each_window_once_and_never_the_whole(predictor, monkeypatch):
    counts, logits = [], Classifier.logits
    monkeypatch.setattr(Classifier, "logits", lambda *given: counts.append(len(given[2])) or logits(*given))
    window = training.SlidingWindow(predictor)
    window.scan(SAMPLES)
    assert sum(counts) == -(-len(SAMPLES) // window.stride)


@pytest.mark.parametrize(("options", "cause"), [({"window": 30}, "keeps the window"), ({"delay": 3}, "at least")])
def test_options_that_cannot_work_are_refused(predictor, options, cause):
    with pytest.raises(InputError, match=cause):
        training.SlidingWindow(predictor, **options)


def test_a_timeline_run_does_not_pass_its_states_off_as_a_clips_label(predictor):
    with pytest.raises(InputError, match="SlidingWindow"):
        predictor.predict(SAMPLES[:20])


def test_the_commands_print_segments_and_their_scores(timeline_run, recordings):
    def run(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout

    file = recordings / "4_inertial.npy"
    rows = json.loads(run("predict", timeline_run, file, "--sliding", "--json"))
    evaluated = json.loads(run("evaluate", timeline_run, "--json"))
    assert [{"file": str(file)} | row for row in evaluated["predictions"][0]["segments"]] == rows
    assert evaluated["test"] == json.loads((timeline_run / "metrics.json").read_text())["test"]
    assert run("predict", timeline_run, file).count(" s  tap (") == 3
    assert "segment F1 100.0%" in (text := run("evaluate", timeline_run))
    assert "0.00 false alarms a minute on 6 segments in 1 recording" in text
