import shutil

import numpy as np
import pytest

from fastfusion import data, training
from fastfusion.errors import InputError
from tests.tiny_runs import same_weights, skeleton_files, train


def test_streams_are_ensembled_with_the_usual_weights(clips, tmp_path):
    results = train(tmp_path, clips, "epochs=1", streams=True)
    members = [training.evaluate(tmp_path / stream).logits for stream in data.STREAMS]
    ensemble = training.evaluate(tmp_path)
    expected = (0.6 * members[0] + 0.6 * members[1] + 0.4 * members[2] + 0.4 * members[3]) / 2
    np.testing.assert_allclose(ensemble.logits, expected, atol=1e-6)
    parts = {stream: results["members"][stream]["test"] for stream in data.STREAMS}
    parts["joint and bone"] = training.evaluate([tmp_path / "joint", tmp_path / "bone"]).scores()
    assert results["test"] == ensemble.scores() | {"streams": parts}
    assert [training.Run.open(tmp_path / stream).task.recipe.input.stream for stream in data.STREAMS] == [*data.STREAMS]
    files = skeleton_files(clips)[:2]
    np.testing.assert_array_equal(
        training.Predictor(tmp_path).probabilities(files),
        training.Predictor(*(tmp_path / stream for stream in data.STREAMS)).probabilities(files),
    )


def test_each_stream_is_fine_tuned_from_its_own(clips, tmp_path):
    train(tmp_path / "first", clips, "epochs=1", streams=True)
    train(tmp_path / "tuned", clips, "epochs=1", f"init_from={tmp_path / 'first'}", streams=True)
    assert training.Run.open(tmp_path / "tuned" / "bone").task.recipe.init_from == str(tmp_path / "first" / "bone")


def test_seeds_share_a_split_and_report_mean_and_deviation(clips, tmp_path):
    results = train(tmp_path, clips, "epochs=1", "seed=4", seeds=3)
    assert list(results["members"]) == ["seed-4", "seed-5", "seed-6"]
    losses = [member["test"]["loss"] for member in results["members"].values()]
    assert results["test"]["loss"] == pytest.approx(np.mean(losses))
    assert results["test"]["deviation"]["loss"] == pytest.approx(np.std(losses, ddof=1))
    assert not same_weights(tmp_path / "seed-4", tmp_path / "seed-5")
    assert training.evaluate(tmp_path).scores()["clips"] == results["members"]["seed-4"]["test"]["clips"]


def test_folds_test_each_clip_once_and_cannot_be_scored_as_an_ensemble(clips, tmp_path):
    results = train(tmp_path, clips, "epochs=1", folds=True)
    tested = [name for fold in results["members"] for name in training.evaluate(tmp_path / fold).selection.names]
    assert len(results["members"]) == 4
    assert len(tested) == len(set(tested)) == 32
    with pytest.raises(InputError, match="test clips differ"):
        training.evaluate(tmp_path)


def test_a_series_resumes_where_it_stopped_and_is_never_overwritten(clips, tmp_path):
    with pytest.raises(InputError, match="typo"):
        train(tmp_path, tmp_path / "typo", seeds=2)
    results = train(tmp_path, clips, "epochs=1", seeds=2)
    stamp = (tmp_path / "seed-0" / "model.safetensors").stat().st_mtime_ns
    with pytest.raises(InputError, match="already holds a run"):
        train(tmp_path, clips, "epochs=1", seeds=2)
    with pytest.raises(InputError, match="other runs"):
        train(tmp_path, clips, "epochs=1", streams=True, resume=True)
    shutil.rmtree(tmp_path / "seed-1")
    other = data.write_synthetic(tmp_path.with_name("other clips"), subjects=4, trials=1, seed=1)
    with pytest.raises(InputError, match="changed since"):
        train(tmp_path, other, "epochs=1", seeds=2, resume=True)
    assert train(tmp_path, clips, "epochs=1", seeds=2, resume=True) == results
    assert (tmp_path / "seed-0" / "model.safetensors").stat().st_mtime_ns == stamp
