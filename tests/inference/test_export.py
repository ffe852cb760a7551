import json

import numpy as np
import pytest
import torch
from scipy.special import softmax

from fastfusion import training
from fastfusion.errors import InputError
from fastfusion.inference import export
from fastfusion.tasks.skeleton import SkeletonTask
from tests.tiny_runs import skeleton_files, train

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    training.export_onnx(trained, path)
    return path


def preprocess(clip, offset=0.5):
    """The steps of the exported notes, as a deployer would write them."""
    clip = clip * 0.5 / np.sqrt(np.square(clip - clip.mean(axis=1, keepdims=True)).sum(axis=2).mean())
    frames = np.floor((np.arange(6) + offset) * len(clip) / 6).astype(int)
    return (clip - clip[0, 1])[frames].transpose(2, 0, 1)[..., None].astype(np.float32)


@pytest.mark.parametrize("batch", [1, 5])
def test_onnx_with_the_documented_preprocessing_equals_the_predictor(exported, trained, clips, batch):
    session, files = onnxruntime.InferenceSession(exported), skeleton_files(clips)[::6][:batch]
    (logits,) = session.run(None, {"skeleton": np.stack([preprocess(np.load(file)) for file in files])})
    predictor = training.Predictor(trained)
    np.testing.assert_allclose(softmax(logits, axis=1), predictor.probabilities(files), atol=1e-4)
    metadata = session.get_modelmeta().custom_metadata_map
    assert tuple(json.loads(metadata["classes"])) == predictor.classes
    assert metadata["preprocessing"] == export.notes_path(exported).read_text()
    assert "floor((i + 0.5) * n / 6)" in metadata["preprocessing"]
    assert "joints [1]" in metadata["preprocessing"]


def test_several_views_are_one_more_axis(clips, tmp_path):
    options = ("input.views=3", "model.bones_and_motion=true", "model.keep_parts=true", "model.time_bins=2")
    train(tmp_path / "run", clips, *options, "model.mag=false")
    training.export_onnx(tmp_path / "run", tmp_path / "model.onnx")
    files = skeleton_files(clips)[::8]
    views = np.array([[preprocess(np.load(file), (view + 0.5) / 3) for view in range(3)] for file in files])
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"skeleton": views})
    np.testing.assert_allclose(softmax(logits, 1), training.Predictor(tmp_path / "run").probabilities(files), atol=1e-4)
    model = training.Run.open(tmp_path / "run").build_model().requires_grad_(False)
    np.testing.assert_allclose(logits, sum(model(view) for view in torch.tensor(views).unbind(1)) / 3, atol=1e-4)
    assert "floor((i + (v + 0.5) / 3) * n / 6)" in export.notes_path(tmp_path / "model.onnx").read_text()


def test_the_file_holds_no_paths_of_this_machine(exported):
    assert b"site-packages" not in exported.read_bytes()
    assert export.__file__.encode() not in exported.read_bytes()


def test_a_model_that_disagrees_is_not_written(exported, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_trace", lambda *arguments: exported.read_bytes())
    monkeypatch.setattr(SkeletonTask, "logits", lambda self, model, inputs: model(inputs["skeleton"]) * 1.01)
    with pytest.raises(InputError, match="differ from PyTorch's"):
        training.export_onnx(trained, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_the_runs_own_files_cannot_be_the_target(trained):
    with pytest.raises(InputError, match=r"must end in \.onnx"):
        training.export_onnx(trained, trained / "model.safetensors")
