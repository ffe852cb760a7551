"""Each skeleton recipe, shortened, on the files that it is meant for."""

import itertools
import runpy
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

from fastfusion import training
from fastfusion.tasks import skeleton
from tests.data.files import ntu_pose, ntu_text, write
from tests.tiny_runs import skeleton_files

SHORT = ("epochs=1", "passes=1", "model.widths=[16]", "input.frames=12", "report=false")


def train(name, data, out, *overrides):
    return training.train(training.load_recipe(name, [*SHORT, *overrides]), data, out, quiet=True)


def assert_predict_equals_evaluate(run, file_of_clip):
    evaluation = training.evaluate(run)
    probabilities = training.Predictor(run).probabilities([file_of_clip(name) for name in evaluation.selection.names])
    np.testing.assert_allclose(probabilities, softmax(evaluation.logits, axis=1), atol=1e-5)
    assert np.array_equal(probabilities.argmax(axis=1), evaluation.logits.argmax(axis=1))


@pytest.mark.parametrize(
    ("recipe", "in_test"),
    [
        ("maformer-ntu60-xsub", "P003"),
        ("maformer-ntu60-xview", "C001"),
        ("maformer-ntu120-xsub", "P003"),
        ("maformer-ntu120-xset", "S001"),
        ("stgcn-ntu", "P003"),
        ("ctrgcn-ntu-paper", "P003"),
    ],
)
def test_ntu(recipe, in_test, tmp_path):
    random = np.random.default_rng(0)
    for setup, camera, performer, action in itertools.product((1, 2, 18), (1, 2), (1, 3), (1, 60)):
        frames = [{body: ntu_pose(random) for body in range(1 + (action == 60))} for _ in range(14)]
        write(tmp_path / "ntu" / f"S{setup:03}C{camera:03}P{performer:03}R001A{action:03}.skeleton", ntu_text(frames))
    results = train(recipe, tmp_path / "ntu", tmp_path / "run", "batch_size=4")
    assert results["test"]["clips"] == (12 if recipe.endswith("ntu120-xsub") else 8)
    assert all(in_test in name for name in training.evaluate(tmp_path / "run").selection.names)
    assert_predict_equals_evaluate(tmp_path / "run", lambda name: tmp_path / "ntu" / f"{name}.skeleton")


def test_skipping_absent_bodies_changes_no_result(clips, tmp_path, monkeypatch):
    settings = ("data.persons=2", "batch_size=8", "precision=float32", "optimizer.name=sgd", "optimizer.lr=0.01")
    settings += ("input.views=2",)
    skipping = train("maformer", clips, tmp_path / "skipping", *settings)
    bounds = []
    monkeypatch.setattr(skeleton, "round_up_bodies", lambda present, slots: bounds.append((present, slots)) or slots)
    dense = train("maformer", clips, tmp_path / "dense", *settings)
    assert set(bounds) == {(8, 16), (16, 32)}
    assert skipping["history"][0]["loss"] == pytest.approx(dense["history"][0]["loss"], rel=1e-3)
    assert skipping["test"]["loss"] == pytest.approx(dense["test"]["loss"], rel=1e-3)


def test_utd_mhad(real_data, tmp_path):
    results = train("maformer-utd-tiny", real_data / "utd-mhad", tmp_path / "run", "epochs=6", "precision=float32")
    assert (results["train"]["clips"], results["test"]["clips"]) == (431, 430)
    assert results["test"]["top1"] > 0.7  # three seeds give 0.77 to 0.86, and a tenth of the rate 0.58
    with zipfile.ZipFile(real_data / "utd-mhad" / "Skeleton.zip") as archive:
        archive.extractall(tmp_path)
    assert_predict_equals_evaluate(tmp_path / "run", lambda name: tmp_path / "Skeleton" / f"{name}_skeleton.mat")


@pytest.mark.parametrize("recipe", ["maformer-ucla", "maformer-ucla-paper", "ctrgcn-ucla", "ctrgcn-ucla-paper"])
def test_nw_ucla_reports_its_duplicates(recipe, real_data, tmp_path):
    results = train(recipe, real_data / "nw-ucla", tmp_path)
    assert "95 of the 464 test clips are exact copies of training clips." in results["notes"]
    assert results["test"]["without_duplicates"]["clips"] == 464 - 95


def test_copies_of_validation_clips_are_no_fresh_test_clips(real_data, tmp_path):
    results = train("maformer-ucla", real_data / "nw-ucla", tmp_path, "data.split=xview-validation", "validation=0.5")
    assert any("validation clips of its own" in note for note in results["notes"])
    assert "95 of the 464 test clips are exact copies of training or validation clips." in results["notes"]
    assert results["test"]["without_duplicates"]["clips"] == 464 - 95
    assert training.evaluate(tmp_path).scores() == results["test"]
    assert training.evaluate(tmp_path, split="validation").scores() == results["validation"]
    assert "without_duplicates" not in results["validation"]


def test_the_general_recipe_takes_pixels_with_missing_joints_and_no_split(clips, tmp_path):
    for number, file in enumerate(skeleton_files(clips)):
        pixels = np.load(file)[:, :17, :2] * (300, -300) + (960, 900)
        pixels[5:8, number % 17] = np.nan
        (tmp_path / "mine" / file.parent.name).mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "mine" / file.parent.name / f"{number}.npy", pixels)
    results = train("maformer", tmp_path / "mine", tmp_path / "run", "epochs=3")
    assert results["history"][-1]["loss"] < 0.8 * results["history"][0]["loss"]
    notes = " ".join(results["notes"])
    assert all(fact in notes for fact in ("stratified", "found17", "96 missing joint")), (
        notes
    )  # Kinect's first 17 are not COCO's
    assert training.Run.open(tmp_path / "run").task.format.channels == "xy"


@pytest.mark.parametrize("recipe", ["stgcn", "ctrgcn"])
def test_a_graph_network_learns_predicts_and_exports(recipe, clips, tmp_path):
    settings = ("epochs=3", "batch_size=8", "model.widths=8,16", "data.modalities=skeleton")
    results = train(recipe, clips, tmp_path / "run", *settings)
    assert results["history"][-1]["loss"] < 0.9 * results["history"][0]["loss"]
    assert_predict_equals_evaluate(tmp_path / "run", lambda name: clips / name)
    pytest.importorskip("onnxruntime")
    assert training.export_onnx(tmp_path / "run", tmp_path / "model.onnx") < 1e-4


def test_the_example_learns(clips, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_maformer.py", str(clips), "--epochs", "12"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_maformer.py"), run_name="__main__")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("epoch")]
    assert losses[-1] < losses[0] / 1.5
