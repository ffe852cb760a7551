import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

from fastfusion import data, training
from fastfusion.errors import InputError
from tests.tiny_runs import skeleton_files, train, train_ucfformer


def test_predict_on_the_test_files_equals_evaluate(trained, clips):
    evaluation = training.evaluate(trained)
    files = [clips / file for file in pd.read_csv(clips / "manifest.csv").skeleton[evaluation.selection.clips]]
    predictor = training.Predictor(trained)
    np.testing.assert_allclose(predictor.probabilities(files), softmax(evaluation.logits, axis=1), atol=1e-5)
    labels = [prediction.label for prediction in predictor.predict_many(files)]
    assert labels == [row["label"] for row in evaluation.predictions()]
    assert len(set(labels)) > 3


def test_a_clips_probabilities_do_not_depend_on_its_batch_or_form(trained, clips):
    files, predictor = skeleton_files(clips), training.Predictor(trained)
    alone = np.concatenate([predictor.probabilities([np.load(file)]) for file in files])
    np.testing.assert_allclose(predictor.probabilities(files), alone, atol=1e-4)
    np.testing.assert_allclose(
        predictor.probabilities([{"skeleton": str(f)} for f in files[::-1]])[::-1], alone, atol=1e-4
    )


def test_replayed_single_clips_may_lack_a_modality(clips, tmp_path):
    train_ucfformer(tmp_path, clips, "test=false")
    predictor = training.Predictor(tmp_path, device="cpu")
    rows = pd.read_csv(clips / "manifest.csv")[["skeleton", "inertial"]][:8].to_dict("records")
    both = [{modality: clips / file for modality, file in row.items()} for row in rows]
    given = [*both, *({"skeleton": clip["skeleton"]} for clip in both[:2]), {"inertial": both[0]["inertial"]}]
    alone = np.concatenate([predictor.probabilities([clip]) for clip in given])
    assert predictor.ensemble.members[0].graphed.replays >= 4
    np.testing.assert_allclose(alone, predictor.probabilities(given), atol=1e-4)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_predictor_that_replays_can_be_copied(duplicate, trained, clips):
    def one_by_one(predictor):
        return [predictor.probabilities([file]) for file in skeleton_files(clips)[:6]]

    expected = one_by_one(predictor := training.Predictor(trained, device="cpu"))
    np.testing.assert_array_equal(one_by_one(other := duplicate(predictor)), expected)
    assert other.ensemble.members[0].graphed.replays == predictor.ensemble.members[0].graphed.replays == 2


def test_batch_norm_is_folded_without_changing_the_result(trained, clips):
    run, predictor, files = (
        training.Run.open(trained),
        training.Predictor(trained, device="cpu"),
        skeleton_files(clips)[:4],
    )
    sampler = data.SkeletonSampler(
        data.read_clips([{"skeleton": f} for f in files], run.task.format), run.task.recipe.input
    )
    model = run.build_model()
    with torch.no_grad():
        np.testing.assert_allclose(predictor.probabilities(files), model(sampler(range(4))).softmax(1), atol=1e-5)

    def norms(module):
        return sum(name.endswith("running_var") for name in module.state_dict())

    assert norms(predictor.ensemble.members[0].model) < norms(model)


def test_one_frame_and_missing_joints_give_probabilities(trained, clips):
    clip = np.load(skeleton_files(clips)[0])
    holed = clip.copy()
    holed[..., 5:9, 3, :] = np.nan
    predictor = training.Predictor(trained)
    with pytest.warns(UserWarning, match="1 of 2 clips.*shorter"):
        np.testing.assert_allclose(predictor.probabilities([clip[..., :1, :, :], holed]).sum(axis=1), 1)
    assert any("4 missing joint" in note for note in predictor.notes)


def test_a_clip_that_does_not_fit_is_refused(trained):
    predictor = training.Predictor(trained)
    with pytest.raises(InputError, match="17"):
        predictor.predict(np.ones((30, 17, 3)))
    with pytest.raises(InputError, match="reads skeleton, not 'inertial'"):
        predictor.predict({"inertial": np.ones((30, 6))})


def test_bfloat16_stays_close_to_float32(trained, clips):
    files = skeleton_files(clips)[::4]
    exact, rounded = (training.Predictor(trained, precision=p).probabilities(files) for p in ("float32", "bfloat16"))
    assert 0 < np.abs(exact - rounded).max() < 0.05


def test_labels_that_look_like_numbers_stay_as_written(clips, tmp_path):
    manifest = pd.read_csv(clips / "manifest.csv")[:8].drop(columns=["inertial", "split"])
    files = [clips / file for file in manifest.skeleton]
    manifest.assign(label=["001", "1.50"] * 4, skeleton=files, subject=list("aabbccdd")).to_csv(
        tmp_path / "list.csv", index=False
    )
    train(tmp_path / "run", tmp_path / "list.csv", "epochs=1", "batch_size=2")
    assert list(training.Predictor(tmp_path / "run").predict(files[0]).probabilities) == ["001", "1.50"]
    assert {row["truth"] for row in training.evaluate(tmp_path / "run").predictions()} == {"001", "1.50"}
