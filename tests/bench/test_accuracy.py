"""The baselines, with a nearest neighbour in aeon's place, which compiles for a minute."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from fastfusion import data
from fastfusion.bench.accuracy.series import Preparation, as_series
from fastfusion.data import ClipStore
from tests.cli.test_commands import call
from tests.tiny_runs import train_ucfformer

MODULE = "aeon.classification.convolution_based"


@pytest.fixture
def fits(monkeypatch):
    """The seed and the series' shape of every fit."""
    seen = []

    class Nearest:
        def __init__(self, random_state):
            self.seed = random_state

        def fit(self, series, labels):
            seen.append((self.seed, series.shape))
            self.series, self.labels = series, labels
            return self

        def predict(self, series):
            return self.labels[[np.square(self.series - one).sum((1, 2)).argmin() for one in series]]

    monkeypatch.setitem(
        sys.modules, MODULE, SimpleNamespace(MiniRocketClassifier=Nearest, MultiRocketClassifier=Nearest)
    )
    return seen


def test_the_baselines_get_the_clips_and_the_modalities_of_train(clips, fits, tmp_path, capsys):
    settings = ("data.test_subjects=1,2", "data.modalities=inertial")
    trained = train_ucfformer(tmp_path, clips, *settings)
    words = [word for setting in settings for word in ("--set", setting)]
    status, out, _ = call(capsys, "baseline", "ucfformer", "--data", clips, "--seeds", 2, "--json", *words)
    results = json.loads(out)
    assert status == 0
    assert [scores["clips"] for scores in results["baselines"].values()] == [trained["test"]["clips"]] * 2
    assert results["baselines"]["MiniRocket"]["top1"] > 1 / 8
    shape = (trained["train"]["clips"], 6, results["preparation"]["length"])
    assert fits[-4:] == [(0, shape), (1, shape)] * 2
    assert all(clips < shape[0] for _, (clips, *_) in fits[:-4])


def test_the_scores_are_printed(clips, fits, capsys):
    status, out, _ = call(capsys, "baseline", "maformer", "--data", clips)
    assert status == 0
    assert "They read skeleton, resampled" in out
    assert "MultiRocket: top-1" in out


@pytest.mark.parametrize("follow", [False, True])
def test_a_skeletons_place_and_size_do_not_count_and_an_absent_modality_is_zero(follow):
    dataset, how, chosen = data.synthetic(2, 1), Preparation(32, follow), np.arange(3)
    moved = ClipStore.from_arrays([None, *(2 * dataset.skeleton[clip] + 5 for clip in range(1, len(dataset)))])
    other = replace(dataset, skeleton=moved)
    series, expected = (as_series(d, ["skeleton"], chosen, how) for d in (other, dataset))
    assert not series[0].any()
    assert expected[1:].std() > 0.5
    np.testing.assert_allclose(series[1:], expected[1:], atol=1e-4)


def test_without_aeon_the_extra_is_named(clips, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, MODULE, None)
    status, _, error = call(capsys, "baseline", "maformer", "--data", clips)
    assert status == 2
    assert "'baselines' extra" in error
