"""Runs that earlier releases saved, from synthetic motion. Never write them again: a new format gets new folders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from fastfusion import training
from tests.tiny_runs import weights

VERSION_1 = Path(__file__).with_name("run_format_1")
# Its recipe has milestones under a constant schedule, which that release let pass.
UCFFORMER = Path(__file__).with_name("ucfformer_0.2.0")


def test_a_run_folder_of_format_1_still_predicts_the_same():
    recorded = json.loads((VERSION_1 / "predictions.json").read_text())
    predictions = training.Predictor(VERSION_1).predict_many(list(np.load(VERSION_1 / "clips.npy")))
    for prediction, expected in zip(predictions, recorded, strict=True):
        assert prediction.probabilities == pytest.approx(expected, abs=1e-4)


def assert_predicts_as_recorded(run):
    predictor = training.Predictor(run, device="cpu")
    for name, expected in json.loads((UCFFORMER / "predictions.json").read_text()).items():
        clip = {modality: UCFFORMER / "clips" / f"{name}_{modality}.npy" for modality in ("skeleton", "inertial")}
        assert predictor.predict(clip).probabilities == pytest.approx(expected, abs=1e-4)


def test_a_ucfformer_run_still_predicts_the_same_and_knows_its_test_clips():
    assert_predicts_as_recorded(UCFFORMER / "finished")
    recorded = json.loads((UCFFORMER / "finished" / "split.json").read_text())
    selection = training.evaluate(UCFFORMER / "finished", UCFFORMER / "clips").selection
    assert selection.names == [name for _, name, *_ in recorded["splits"]["test"]]


def test_its_checkpoint_resumes_to_the_same_predictions(tmp_path):
    run = shutil.copytree(UCFFORMER / "interrupted", tmp_path / "run")
    training.train(run / "recipe.toml", UCFFORMER / "clips", run, resume=True, quiet=True)
    assert_predicts_as_recorded(run)


def test_it_is_fine_tuned_with_its_own_recipe(tmp_path):
    source = UCFFORMER / "finished"
    recipe = training.load_recipe(source / "recipe.toml", [f"init_from={source}", "optimizer.lr=1e-12", "epochs=1"])
    training.train(recipe, UCFFORMER / "clips", tmp_path, quiet=True)
    torch.testing.assert_close(weights(tmp_path)["hidden.weight"], weights(source)["hidden.weight"])
