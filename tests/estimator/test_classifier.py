import enum
import json
import pickle
import random
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.utils import estimator_checks
from typer.testing import CliRunner

from fastfusion import ActionClassifier, training
from fastfusion.cli import app
from fastfusion.errors import InputError
from tests.tiny_runs import TINY_UCFFORMER, before_step, skeleton_files, tiny

pytestmark = pytest.mark.filterwarnings("ignore:The label is a guess")
Gesture = enum.Enum("Gesture", "UP DOWN")
SMALL = {"min_steps_per_epoch": 1, "model.widths": [16], "input.frames": 6}


def for_sensors(*overrides, **parameters):
    return ActionClassifier(training.load_recipe("ucfformer", [*TINY_UCFFORMER, *overrides]), **parameters)


def waves(count=12):
    """Sensor clips of unequal lengths, whose class is the sign of their first channel."""
    random, labels = np.random.default_rng(0), np.arange(count) % 2
    times = [np.arange(random.integers(60, 90))[:, None] for _ in labels]
    clips = [np.sin(t / 5 + random.uniform(0, 6, 3)) + random.normal(0, 0.1, (len(t), 3)) for t in times]
    return [clip + (4 * label - 2, 0, 0) for clip, label in zip(clips, labels, strict=True)], labels  # noqa: RUF005


@pytest.fixture(scope="module")
def poses(clips):
    files = skeleton_files(clips)
    return [np.load(file) for file in files], np.arange(32) // 4 * 5, np.arange(32) % 4


@pytest.fixture(scope="module")
def fitted(poses):
    return ActionClassifier(epochs=2, batch_size=8, settings=SMALL).fit(*poses)


def test_it_learns_in_cross_validation_by_subject():
    X, y = waves()
    model = for_sensors("epochs=8", "min_steps_per_epoch=3", "optimizer.warmup_epochs=0", learning_rate=0.01)
    assert cross_val_score(model, X, y, groups=np.arange(12) // 2, cv=GroupKFold(2)).tolist() == [1, 1]


def test_a_search_sets_the_recipe_and_routes_subjects_to_validation(poses):
    X, y, subjects = poses
    model = ActionClassifier(tiny("validation=0.3"))
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(model, {"epochs": np.array([1, 2])}, cv=GroupKFold(2), error_score="raise")
        search.fit(X, y, groups=subjects)
    metrics = search.best_estimator_.metrics_
    assert len(metrics["history"]) == search.best_params_["epochs"]
    assert "1 of 4 subjects are held out whole" in " ".join(metrics["notes"])


def test_a_saved_run_serves_the_commands_and_opens_again(fitted, poses, clips, tmp_path):
    X, run = poses[0], fitted.save(tmp_path / "run")
    probabilities = fitted.predict_proba(X)
    printed = CliRunner().invoke(app, ["predict", str(run), str(skeleton_files(clips)[5]), "--json"]).stdout
    by_name = json.loads(printed)[0]["probabilities"]
    np.testing.assert_allclose([by_name[str(label)] for label in fitted.classes_], probabilities[5], atol=1e-5)
    for copy in (ActionClassifier.open(run), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(copy.classes_, np.arange(8) * 5, strict=True)
        np.testing.assert_array_equal(copy.predict_proba(X), probabilities)
    np.testing.assert_array_equal(clone(ActionClassifier.open(run)).fit(*poses).predict_proba(X), probabilities)
    with pytest.raises(InputError, match="is not empty"):
        fitted.save(run)


def test_a_run_of_the_command_opens(trained, clips):
    model, files = ActionClassifier.open(trained), skeleton_files(clips)
    predictor = training.Predictor(trained)
    expected = np.array(predictor.classes)[predictor.probabilities(files).argmax(1)]
    assert model.predict([np.load(file) for file in files]).tolist() == expected.tolist()


def test_it_leaves_nothing_behind_and_threads_agree(fitted, poses, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("FASTFUSION_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    def probabilities(_):
        return clone(fitted).fit(*poses).predict_proba(poses[0])

    before = state()
    with torch.no_grad(), ThreadPoolExecutor(2) as pool:
        results = [probabilities(0), *pool.map(probabilities, range(2))]
    assert all(np.array_equal(result, fitted.predict_proba(poses[0])) for result in results)
    assert state() == before
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_an_interrupt_reaches_the_caller_and_keeps_nothing(fitted, poses, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before_step(monkeypatch, 1, lambda learner: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as stop:
        clone(fitted).fit(*poses)
    assert "resume" not in str(stop.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("pair", [(False, True), (2.0, 10.0), ("<b>", "跳ぶ"), (b"a", b"b"), tuple(Gesture)], ids=str)
def test_labels_come_back_as_they_were_given(pair):
    X, numbers = waves()
    y = [pair[number] for number in numbers]
    model = for_sensors().fit(X, y)
    assert model.classes_.tolist() == list(pair)
    assert model.score(X, y) == np.mean(model.predict_proba(X).argmax(1) == numbers)


def test_both_modalities_in_a_table_where_a_clip_may_lack_one(poses):
    X = pd.DataFrame({"skeleton": poses[0][:12], "inertial": [None, *waves()[0][1:]]})
    model = for_sensors().fit(X, pd.Series(list("ab" * 6), dtype="category"))
    both, alone = (model.predict_proba(part) for part in (X, X.skeleton))
    assert np.isclose(both, alone).all(1).tolist() == [True] + [False] * 11


def test_other_axes_padding_and_named_columns_give_the_same_model():
    X, y = waves()
    expected = for_sensors().fit(X, y).predict_proba(X)
    padded = np.stack([np.pad(clip, ((0, 90 - len(clip)), (0, 0)), constant_values=np.nan).T for clip in X])
    np.testing.assert_array_equal(for_sensors().fit(padded, y).predict_proba(torch.tensor(padded)), expected)
    tables = [pd.DataFrame(clip, columns=["acc_x", "acc_y", "acc_z"]) for clip in X]
    reversed_columns = [table.iloc[:, ::-1] for table in tables]
    np.testing.assert_array_equal(for_sensors().fit(tables, y).predict_proba(reversed_columns), expected)


def test_a_clip_that_cannot_be_judged_gets_a_warning_and_a_reason(fitted, poses):
    X = [poses[0][0], np.zeros((30, 20, 3))]
    with pytest.warns(UserWarning, match="The label is a guess for 1 of 2 clips: no body is seen"):
        assert len(fitted.predict(X)) == 2
    assert fitted.doubts(X) == [None, "no body is seen"]


@pytest.mark.parametrize(
    ("parameters", "y", "cause"),
    [
        ({}, [1] * 12, "has one class"),
        ({}, [1, 2], "12 clips, but 2 labels"),
        ({}, [1, None] * 6, "clip 1: has no label"),
        ({}, np.array([1, "1"] * 6, object), "both written 1"),
        ({"epochs": 0}, None, "'epochs' must be"),
        ({"settings": {"input.dropuot": 0}}, None, "did you mean 'input.dropout'"),
        ({"settings": {"data.test_share": 0.2}}, None, "fit trains on all of X"),
        ({"recipe": "maformer"}, None, "has no skeleton clips"),
        ({"learning_rate": 1e30, "epochs": 4}, None, r"^the (loss|weights) [^/]*; lower learning_rate"),
    ],
)
def test_bad_input_is_named(parameters, y, cause):
    X, labels = waves()
    with pytest.raises(InputError, match=cause):
        for_sensors().set_params(**parameters).fit(X, labels if y is None else y)


def test_a_clip_with_swapped_axes_is_refused_in_the_estimators_words():
    X, y = waves()
    with pytest.raises(InputError, match="but 3 are needed; give the channels and the axes as in fit"):
        for_sensors().fit(X, y).predict([X[0].T])


def test_a_clock_among_the_channels_is_refused_in_the_estimators_words():
    X, y = waves()
    with pytest.raises(InputError, match=r"channel 4 runs like a clock.*Leave it out of the clips$"):
        for_sensors().fit([np.c_[clip, np.arange(len(clip))] for clip in X], y)


@pytest.mark.parametrize(
    "check",
    [
        "check_no_attributes_set_in_init",
        "check_parameters_default_constructible",
        "check_get_params_invariance",
        "check_set_params",
        "check_estimators_unfitted",
        "check_estimators_overwrite_params",
        "check_dict_unchanged",
        "check_methods_subset_invariance",
        "check_classifiers_regression_target",
        "check_supervised_y_2d",
        "check_requires_y_none",
    ],
)
def test_scikit_learns_own_checks(check):
    getattr(estimator_checks, check)("ActionClassifier", for_sensors(axes="T"))
