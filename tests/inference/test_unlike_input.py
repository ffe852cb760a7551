"""Input unlike the training clips is mended, or gets no label and the reason."""

import dataclasses
import json
import re
import shutil

import numpy as np
import pytest
from scipy.special import softmax

from fastfusion import data, training
from fastfusion.layouts import KINECT20, Layout
from fastfusion.runs.folder import save_model
from fastfusion.tasks.profile import RESIZED, Profile, learn_profile
from tests.cli.test_commands import call
from tests.runs.test_released_runs import VERSION_1
from tests.tiny_runs import skeleton_files, train, train_ucfformer

random = np.random.default_rng(0)
SKELETON_DAMAGE = {
    "z up": (lambda clip: clip[..., [0, 2, 1]], "another axis point up"),
    "y down": (lambda clip: clip * [1, -1, 1], "another axis point up"),
    "depth reversed": (lambda clip: clip * [1, 1, -1], "axis reversed"),
    "joints reversed": (lambda clip: clip[:, ::-1], "another order"),
    "left for right": (lambda clip: clip[:, KINECT20.mirror_order], "left and right"),
    "noise": (lambda clip: random.normal(size=clip.shape), "noise"),
    "one pose": (lambda clip: clip[:1].repeat(len(clip), 0), "moves far less"),
    "many clips as one": (lambda clip: np.tile(clip, (10, 1, 1)), "longer .* sliding window"),
    "zeros": (lambda clip: 0 * clip, "no body"),
    "no depth": (lambda clip: clip * [1, 1, 0], "flat"),
    "an arm unseen": (lambda clip: clip * ~np.isin(range(20), KINECT20.parts[2])[:, None], "never seen"),
    "mostly nobody": (lambda clip: np.concatenate([0 * clip, clip[::2]]), "a gap"),
}
SENSOR_DAMAGE = {
    "m/s²": (lambda clip: clip * ([9.81] * 3 + [1] * 3), r"sensor 1 of 2 reads [\d.]+ times more .* unit"),
    "rad/s": (lambda clip: clip / ([1] * 3 + [57.3] * 3), "unit"),
    "gyroscope first": (lambda clip: np.roll(clip, 3, 1), "unit"),
    "noise": (lambda clip: random.normal(clip.mean(0), clip.std(0), clip.shape), "noise"),
    "zeros": (lambda clip: 0 * clip, "only zeros"),
    "many clips as one": (lambda clip: np.tile(clip, (10, 1)), "longer"),
}


@pytest.fixture(scope="module")
def strangers():
    """Other performers than those of the 24 clips that the runs here train on."""
    return data.synthetic(subjects=3, trials=1, seed=5)


@pytest.fixture(scope="module")
def poses(strangers):
    return [clip[0] for clip in strangers.skeleton]


@pytest.fixture(scope="module")
def predictor(trained):
    return training.Predictor(trained)


@pytest.fixture(scope="module")
def sensor_predictor(clips, tmp_path_factory):
    train_ucfformer(run := tmp_path_factory.mktemp("run"), clips, "data.modalities=[inertial]")
    return training.Predictor(run)


def assert_no_label(predictions, reason):
    assert {(p.label, p.confidence) for p in predictions} == {(None, 0)}
    assert all(re.search(reason, p.reason) for p in predictions), {p.reason for p in predictions}


def test_new_people_keep_their_labels(predictor, sensor_predictor, strangers, poses):
    signals = [clip[0, :, 0] for clip in strangers.inertial]
    assert {p.reason for p in predictor.predict_many(poses) + sensor_predictor.predict_many(signals)} == {None}


@pytest.mark.parametrize(("damage", "reason"), SKELETON_DAMAGE.values(), ids=SKELETON_DAMAGE)
def test_a_skeleton_unlike_the_training_clips(predictor, poses, damage, reason):
    *damaged, intact = predictor.predict_many([*map(damage, poses[:8]), poses[0]])
    assert_no_label(damaged, reason)
    assert intact.label == predictor.predict(poses[0]).label


@pytest.mark.parametrize(("damage", "reason"), SENSOR_DAMAGE.values(), ids=SENSOR_DAMAGE)
def test_a_signal_unlike_the_training_clips(sensor_predictor, strangers, damage, reason):
    waves = [strangers.inertial[index][0, :, 0] for index in np.flatnonzero(strangers.labels == 7)]
    assert_no_label(sensor_predictor.predict_many(map(damage, waves)), reason)


def test_a_run_in_metres_scales_another_unit(poses, tmp_path):
    train(tmp_path / "run", None, "epochs=4")
    predictor = training.Predictor(tmp_path / "run")
    assert not predictor.tasks[0].format.rescale
    in_metres, in_feet = predictor.probabilities(poses), predictor.probabilities([clip * 3.28 for clip in poses])
    assert predictor.notes == [RESIZED]
    np.testing.assert_allclose(predictor.probabilities([clip / 5 for clip in poses]), in_feet, atol=1e-4)
    assert (in_feet.argmax(1) == in_metres.argmax(1)).mean() > 0.8

    folder = data.write_synthetic(tmp_path / "feet", subjects=3, trials=1, seed=5)
    for file in skeleton_files(folder):
        np.save(file, np.load(file) * 3.28)
    evaluation = training.evaluate(tmp_path / "run", folder)
    assert RESIZED in evaluation.selection.notes
    np.testing.assert_allclose(softmax(evaluation.logits, 1), in_feet[evaluation.selection.clips], atol=1e-4)


def test_another_known_order_of_the_same_joints_is_undone(predictor, poses):
    expected, reordered = predictor.probabilities(poses), [clip[:, [3, 2, 1, 0, *range(4, 20)]] for clip in poses]
    np.testing.assert_allclose(predictor.probabilities(reordered), expected, atol=1e-4)
    assert predictor.notes == ["Joints in the order of utd20 were put in the run's order."]


def test_the_command_prints_the_reason_and_labels_the_other_files(trained, poses, tmp_path, capsys):
    files = [tmp_path / f"{name}.npy" for name in ("intact", "z_up", "zeros")]
    for file, clip in zip(files, [poses[0], poses[0][..., [0, 2, 1]], 0 * poses[0]], strict=True):
        np.save(file, clip)
    code, out, _ = call(capsys, "predict", trained, *files, "--json")
    assert [(row["label"] is None, "reason" in row) for row in json.loads(out)] == [(False, False), *[(True, True)] * 2]
    assert (code, call(capsys, "predict", trained, files[2])[1]) == (0, f"{files[2]}: no label: no body is seen\n")


def test_an_array_of_probabilities_comes_with_a_warning(predictor, poses):
    with pytest.warns(UserWarning, match="No label for 1 of 2 clips: .*another order"):
        assert predictor.probabilities([poses[0], poses[0][:, ::-1]]).shape == (2, 8)


def test_evaluate_scores_every_clip_and_says_which_get_no_label(trained, tmp_path):
    folder = data.write_synthetic(tmp_path, subjects=2, trials=1, seed=5)
    np.save(file := folder / "wave" / "subject2_trial1_skeleton.npy", np.load(file)[..., [0, 2, 1]])
    evaluation = training.evaluate(trained, folder)
    (row,) = (row for row in evaluation.predictions() if row["label"] is None)
    assert (row["truth"], evaluation.scores()["clips"]) == ("wave", 8)
    assert f"No label for 1 of 8 clips: {row['reason']}" in evaluation.selection.notes


def test_format_1_has_no_check_but_one_doubt_in_an_ensemble_is_enough(trained, predictor, poses, tmp_path):
    assert training.Predictor(VERSION_1).predict(np.load(VERSION_1 / "clips.npy")[0][..., ::-1, :]).label
    run = training.Run.open(shutil.copytree(trained, tmp_path / "unchecked"))
    del run.task.facts["profile"]
    save_model(run.folder, run.task, run.build_model())
    assert training.Predictor(run.folder).predict(poses[0][:, ::-1]).label
    assert_no_label([training.Predictor(run.folder, trained).predict(poses[0][:, ::-1])], "another order")


def test_a_layout_without_legs_still_knows_its_axes(poses):
    arms = {"parents": [0, 0, 1, 2, 0, 4, 5], "parts": {"one": [0, 1, 2, 3], "other": [4, 5, 6]}, "centre": [0]}
    joints, form = [2, 4, 5, 6, 8, 9, 10], data.ClipFormat(Layout.from_dict(arms), rescale=True)
    whole = data.synthetic(subjects=4, trials=1)
    cut = data.read_clips([clip[:, :, joints] for clip in whole.skeleton], form)
    dataset = dataclasses.replace(whole, format=form, skeleton=cut.skeleton)
    profile = Profile(learn_profile(dataset, whole.splits["train"]))
    bows = [clip[:, joints] for clip in poses[::8]]
    turned = data.read_clips([*bows, *(clip * [-1, -1, 1] for clip in bows)], form)
    assert [bool(reason) for reason in profile.screen(turned, np.arange(6))[1]] == [False] * 3 + [True] * 3


def test_utd_mhads_new_subjects_pass_and_their_damaged_clips_do_not(real_data):
    dataset = data.load(real_data / "utd-mhad", modalities=("skeleton", "inertial"))
    profile, test = Profile(learn_profile(dataset, dataset.splits["train"])), dataset.splits["test"]
    assert np.mean([bool(reason) for reason in profile.screen(dataset, test)[1]]) <= 0.02
    for name, (damage, _) in SKELETON_DAMAGE.items():
        if name != "zeros":
            damaged = data.read_clips([damage(dataset.skeleton[index][0]) for index in test[::8]], dataset.format)
            assert np.mean([not reason for reason in profile.screen(damaged, np.arange(len(damaged)))[1]]) <= 0.1, name


def test_the_notes_count_the_repairs_of_the_whole_call(predictor, poses):
    holed = poses[0].copy()
    holed[5, 7] = np.nan
    predictor.predict_many([holed, holed, 0 * holed, holed])  # the empty clip divides the others
    assert predictor.notes == ["3 missing joint positions were interpolated."]
