import json
import shutil
import signal

import numpy as np
import pytest

from fastfusion import data, training
from fastfusion.errors import InputError
from fastfusion.runs.selection import split_data, with_data_path
from fastfusion.training.engine.signals import Interrupted
from fastfusion.training.timelines import course, decoding
from tests.timelines import QUICK, RATE, performance, train_timeline, write_manifest
from tests.tiny_runs import TINY_UCFFORMER, before_step, same_weights, train, train_ucfformer, weights

BRIEF = ("epochs=2", "min_steps_per_epoch=2", "timeline.stride=6")


def course_of(path, *overrides):
    recipe = with_data_path(training.load_recipe("ucfformer", [*TINY_UCFFORMER, *QUICK, *overrides]), path)
    return course.Course(recipe, split_data(recipe, []), None)


def test_windows_are_labelled_by_their_middle_and_come_from_training_recordings_alone(tmp_path):
    folder = write_manifest(tmp_path, subjects=3)
    for subject in range(3):  # each sample tells its own place
        frames = len(performance(subject)[0])
        np.save(folder / f"{subject}_inertial.npy", np.c_[np.arange(frames), np.full((frames, 2), subject)])
    windows = course_of(folder, "data.validation_subjects=1", "timeline.window=21").windows
    truth = np.full(len(performance(0)[0]), "(idle)", object)
    for label, start, end in performance(0)[1]:
        truth[start:end] = label
    assert set(windows.inertial.frames) == {21}
    assert not windows.inertial.values[..., 1].any()
    middles = windows.inertial.values[10::21, 0, 0].astype(int)
    assert [windows.classes[state].split()[0] for state in windows.labels] == truth[middles].tolist()
    assert set(windows.labels) == set(range(10))
    # The shake's middle is drawn by the root of its length, beside its start, which lasts a third of a window.
    drawn = np.bincount(windows.labels[windows.splits["train"]])
    assert drawn[5] / drawn[4] == pytest.approx(np.sqrt(((truth == "shake").sum() - 14) / 7), rel=0.03)


def test_a_label_on_every_row_may_name_idle_time_and_one_action_is_enough(tmp_path):
    for subject in range(3):
        samples, spans = performance(subject, [("lift", 1.5, 2)] * 3)
        labels = np.full(len(samples), "Idle", object)
        for label, start, end in spans:
            labels[start:end] = label
        rows = [f"{x},{y},{z},{label},{subject}" for (x, y, z), label in zip(samples, labels, strict=True)]
        (tmp_path / f"{subject}.csv").write_text("\n".join(["ax,ay,az,label,subject", *rows]))
    results = train_timeline(tmp_path / "run", tmp_path)
    assert results["test"]["by_class"] == {"lift": {"segment_f1": 1.0, "segments": 3}}
    assert training.evaluate(tmp_path / "run").scores() == results["test"]


def write_rows(folder, idle, action):
    samples, spans = performance(0, [("lift", 1.5, 2)] * 3)
    labels = np.full(len(samples), idle, object)
    for _, start, end in spans:
        labels[start:end] = action
    rows = [f"{x},{y},{z},{label}" for (x, y, z), label in zip(samples, labels, strict=True)]
    (folder / "a.csv").write_text("\n".join(["ax,ay,az,label", *rows]))
    return folder / "a.csv"


@pytest.mark.parametrize("label", ["0", "-1", "-"])
def test_a_label_that_may_mean_idle_time_is_asked_about(tmp_path, label):
    path = write_rows(tmp_path, label, "1")
    with pytest.raises(InputError, match=f"--set timeline.idle={label}, and otherwise"):
        course_of(path, *BRIEF)
    assert course_of(path, *BRIEF, f"timeline.idle={label}").task.timeline.actions == ["1"]
    assert set(course_of(path, *BRIEF, "timeline.idle=[]").task.timeline.actions) == {label, "1"}


def test_beside_unlabelled_time_the_label_0_is_an_action(tmp_path):
    assert course_of(write_rows(tmp_path, "", "0"), *BRIEF).task.timeline.actions == ["0"]


def test_a_label_cannot_have_the_name_of_another_ones_state(tmp_path):
    with pytest.raises(InputError, match="rename that label"):
        course_of(write_rows(tmp_path, "lift (end)", "lift"), *BRIEF)


def test_the_decoder_is_chosen_without_the_test_recordings_and_kept(recordings, tmp_path, monkeypatch):
    used = []

    def choose(segmenter, truths):
        used.append([truth.subject for truth in truths])
        return segmenter.plan.decoding | {"threshold": 0.123}

    monkeypatch.setattr(course, "choose_decoding", choose)
    train_timeline(tmp_path / "a", recordings, *BRIEF)
    results = train_timeline(tmp_path / "b", recordings, *BRIEF, "data.validation_subjects=2")
    assert used == [list("0123"), ["2"]]
    assert results["timeline"]["chosen_on"] == "validation"
    assert training.SlidingWindow(training.Predictor(tmp_path / "b")).threshold == 0.123


def test_choosing_leaves_a_setting_that_scores_badly(recordings, timeline_run):
    segmenter = training.SlidingWindow(training.Predictor(timeline_run))._live.segmenter
    segmenter.plan.decoding["idle_bonus"] = 50
    assert decoding.choose_decoding(segmenter, course_of(recordings)._truths[:1])["idle_bonus"] < 3


def test_a_resumed_run_equals_an_unbroken_one(recordings, tmp_path, monkeypatch):
    whole = train_timeline(tmp_path / "whole", recordings, *BRIEF)
    with monkeypatch.context() as patch:
        before_step(patch, 2, lambda learner: signal.raise_signal(signal.SIGINT))
        with pytest.raises(Interrupted):
            train_timeline(tmp_path / "broken", recordings, *BRIEF)
    resumed = train_timeline(tmp_path / "broken", recordings, *BRIEF, resume=True)
    assert same_weights(tmp_path / "whole", tmp_path / "broken")
    assert (resumed["test"], resumed["timeline"]) == (whole["test"], whole["timeline"])


def test_seeds_of_a_skeleton_model_are_averaged_and_form_an_ensemble(tmp_path):
    folder = write_manifest(tmp_path / "data", subjects=2, modalities=("skeleton",))
    results = train(tmp_path / "run", folder, "timeline.enabled=true", f"data.frame_rate={RATE}", *BRIEF, seeds=2)
    each = [member["test"]["frame_accuracy"] for member in results["members"].values()]
    assert results["test"]["frame_accuracy"] == pytest.approx(np.mean(each))
    assert training.evaluate(tmp_path / "run").scores()["segments"] == 6


def test_folds_of_two_modalities_test_on_each_subjects_recording(tmp_path):
    folder = write_manifest(tmp_path / "data", subjects=2, modalities=("skeleton", "inertial"))
    results = train_timeline(tmp_path / "run", folder, f"data.frame_rate={RATE}", *BRIEF, folds=True)
    for subject, member in enumerate(results["members"].values()):
        assert member["test"]["minutes"] == pytest.approx(len(performance(subject)[0]) / RATE / 60)


def test_a_run_on_clips_lends_each_class_to_the_middle_of_its_action(recordings, tmp_path):
    train_ucfformer(tmp_path / "clips", recordings, *QUICK[1:], "epochs=1", "min_steps_per_epoch=1")
    train_timeline(tmp_path / "run", recordings, *BRIEF, f"init_from={tmp_path / 'clips'}", "optimizer.lr=1e-12")
    name = next(name for name in weights(tmp_path / "run") if name.startswith("classifiers."))
    np.testing.assert_allclose(weights(tmp_path / "run")[name][2::3], weights(tmp_path / "clips")[name], atol=1e-6)


def test_other_data_is_scored_without_the_recordings_that_the_run_has_seen(timeline_run, recordings, tmp_path):
    folder = shutil.copytree(recordings, tmp_path / "data")
    rows = [line.split(",") for line in (folder / "manifest.csv").read_text().splitlines()]
    (folder / "manifest.csv").write_text("\n".join(",".join(row[:3] + row[4:]) for row in rows[:-1]))
    assert [recording.subject for recording in training.evaluate(timeline_run, folder).recordings] == ["4"]


def test_input_that_cannot_give_a_timeline_is_refused_before_a_folder_is_made(recordings, clips, tmp_path):
    for given, overrides, cause in (
        (clips, [], "needs whole recordings"),
        (data.load(recordings), [], "read from the files"),
        (recordings, ["timeline.idle=tap,lift,shake"], "no action is left"),
        (recordings, ["timeline.window=1000s"], "the longest recording"),
        (recordings, ["timeline.stride=1s"], "three strides"),
        (recordings, ["timeline.enabled=false", "timeline.window=1s"], "no effect without --timeline"),
    ):
        with pytest.raises(InputError, match=cause):
            train_timeline(tmp_path / "run", given, *overrides)
        assert not (tmp_path / "run").exists()


def test_the_metrics_state_the_window_and_the_delay(timeline_run):
    stated = json.loads((timeline_run / "metrics.json").read_text())["timeline"]
    window = training.SlidingWindow(training.Predictor(timeline_run))
    assert (stated["window"], stated["delay"]) == (window.window / RATE, window.delay) == (1, 2)
