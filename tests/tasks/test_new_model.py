"""A new skeleton model is one file and a recipe. Here the file belongs to another installed package."""

import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

from fastfusion import plugins, training
from fastfusion.errors import InputError
from fastfusion.models import register_skeleton_model, registry
from fastfusion.models.backbones.per_window import PerWindow
from tests.tiny_runs import skeleton_files, weights

RECIPE = """
extends = "maformer"
task = "pooling"
epochs = 8
batch_size = 8
device = "cpu"
precision = "float32"

[model]
width = 24
"""


@contextmanager
def installed(site, entry_point="pooling = pooling_model"):
    (site / "pooling-1.0.dist-info").mkdir(parents=True)
    (site / "pooling-1.0.dist-info" / "METADATA").write_text("Metadata-Version: 2.1\nName: pooling\nVersion: 1.0\n")
    (site / "pooling-1.0.dist-info" / "entry_points.txt").write_text(f"[fastfusion.skeleton_models]\n{entry_point}\n")
    shutil.copy(Path(__file__).with_name("pooling_model.py"), site)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(site)
            plugins.installed.cache_clear()
            yield
    finally:
        plugins.installed.cache_clear()
        sys.modules.pop("pooling_model", None)
        registry.MODELS.pop("pooling", None)


@pytest.fixture
def package(tmp_path):
    with installed(tmp_path / "site"):
        yield


@pytest.fixture(scope="module")
def run(clips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plug-in")
    (folder / "pooling.toml").write_text(RECIPE)
    with installed(folder / "site"):
        recipe = training.load_recipe(folder / "pooling.toml", ["data.persons=2", "input.views=2"])
        training.train(recipe, clips, folder / "run", quiet=True)
    return folder / "run"


def test_it_learns_and_predicts_as_it_evaluates(run, package, clips):
    evaluation = training.evaluate(run)
    assert evaluation.scores()["top1"] >= 0.75  # chance is 1 in 8
    assert weights(run)["last.weight"].shape == (8, 24)
    files = [clips / file for file in pd.read_csv(clips / "manifest.csv").skeleton[evaluation.selection.clips]]
    np.testing.assert_allclose(training.Predictor(run).probabilities(files), softmax(evaluation.logits, 1), atol=1e-5)


def test_it_exports(run, package, tmp_path):
    assert training.export_onnx(run, tmp_path / "model.onnx") < 1e-4


def test_its_report_has_the_sections_that_any_network_allows(run):
    report = (run / "report.html").read_text()
    assert "Features by class" in report
    assert "Attention on the skeleton" not in report
    assert "Accuracy against frame count" not in report


def test_it_is_fine_tuned_onto_fewer_classes(run, package, clips, tmp_path):
    for file in skeleton_files(clips)[:8]:
        (tmp_path / "two" / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tmp_path / "two" / file.parent.name)
    overrides = [f"init_from={run}", "epochs=1", "optimizer.lr=1e-12", "report=false"]
    training.train(training.load_recipe(run / "recipe.toml", overrides), tmp_path / "two", tmp_path / "run", quiet=True)
    torch.testing.assert_close(weights(tmp_path / "run")["last.weight"], weights(run)["last.weight"][:2])


def test_it_serves_as_ucfformers_backbone(package, clips, tmp_path):
    overrides = ["model.skeleton.architecture=pooling", "model.skeleton.options.width=5", "epochs=1", "report=false"]
    training.train(
        training.load_recipe("ucfformer", [*overrides, "input.steps=2"]), clips, tmp_path / "run", quiet=True
    )
    assert training.Run.open(tmp_path / "run").build_model().backbones["skeleton"].network.last.weight.shape == (64, 5)
    with pytest.raises(InputError, match=r"'model\.skeleton\.widths' = \[5\] has no effect"):
        training.load_recipe("ucfformer", [*overrides, "model.skeleton.widths=5"])


def test_absent_windows_stay_out_of_a_backbones_batch_statistics():
    norm = torch.nn.BatchNorm1d(1, momentum=1.0)
    x, mask = torch.tensor([0.0, 7, 0, 7, 7, 0]).view(3, 2, 1), torch.tensor([0, 1, 0, 1, 1, 0]).view(3, 2).bool()
    PerWindow(norm, 1)(x, mask)
    assert norm.running_mean.item() == pytest.approx(7)
    distinct = torch.arange(6.0).view(3, 2, 1)
    assert torch.equal(PerWindow(torch.nn.Identity(), 1)(distinct, mask)[mask], distinct[mask])


def test_without_its_package_the_run_says_so(run):
    with pytest.raises(InputError, match=r"recipe\.toml: .* not 'pooling'; if a package has that model, install it"):
        training.Predictor(run)


@pytest.mark.parametrize("name", ["pooling_model", "pooling_model:build"])
def test_a_recipe_cannot_name_code_to_import(name, package):
    with pytest.raises(InputError, match="must be one of ctrgcn, maformer, pooling, stgcn, ucfformer"):
        training.load_recipe("demo", [f"task={name}"])
    assert "pooling_model" not in sys.modules


def test_its_keys_are_checked(package):
    with pytest.raises(InputError, match=r"did you mean 'model\.width'"):
        training.load_recipe("demo", ["task=pooling", "model.widths=8"])


def test_an_entry_point_must_register_its_own_name(tmp_path):
    with installed(tmp_path, "other = pooling_model"), pytest.raises(InputError, match="no model called 'other'"):
        training.load_recipe("demo", ["task=other"])


def test_a_model_cannot_take_anothers_name():
    with pytest.raises(ValueError, match="a name of its own"):
        register_skeleton_model("maformer")(lambda classes, format, settings: torch.nn.Identity())
