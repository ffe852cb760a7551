import json
import subprocess
import sys
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location

import numpy as np
import pytest
from scipy.ndimage import uniform_filter1d

from fastfusion import data, layouts, training
from fastfusion.data.formats import signals
from fastfusion.data.formats.names import channel_name
from fastfusion.data.formats.tables.units import as_unit
from fastfusion.errors import InputError
from fastfusion.inference import export, metrics
from fastfusion.inference.deploy.bundle import bundle
from fastfusion.tasks import skeleton
from tests.timelines import performance
from tests.tiny_runs import skeleton_files, train

pytest.importorskip("onnxruntime")
from fastfusion.inference.deploy.check import run_alone

ODD_NAMES = ('"""', "'); raise SystemExit #\\", "{model} $x\nimport os", "跳ぶ")
BRIEF = ("epochs=1", "min_steps_per_epoch=1", "report=false", "test=false", "device=cpu")


def loaded(path):
    """Without an entry in `sys.modules`, which a dataclass with a quoted annotation would need."""
    spec = spec_from_file_location("written", path)
    spec.loader.exec_module(module := module_from_spec(spec))
    return vars(module)


def assert_as_predict(written, model, runs, calls, same_clips=None):
    """In a process that cannot import torch, scipy or fastfusion."""
    found = run_alone(written.read_text(encoding="utf-8"), model.read_bytes(), calls)
    expected = training.Predictor(runs).predict_many(same_clips or [clip for clip, _ in calls])
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours["label"], ours.get("reason")) == (theirs.label, theirs.reason)
        assert list(ours["probabilities"]) == list(theirs.probabilities)
        np.testing.assert_allclose(*([*p.values()] for p in (ours["probabilities"], theirs.probabilities)), rtol=1e-4)
    return expected


@pytest.fixture(scope="module")
def ensemble(clips, tmp_path_factory):
    """Two streams, one with views, on 2D keypoints of two people, with odd class names and a known rate."""
    folder, files = tmp_path_factory.mktemp("ensemble"), skeleton_files(clips)
    poses = [np.load(file) * (100, -100, 0) + (300, 200, 0.9) for file in files]
    poses[0] = np.stack([poses[0], poses[0] + (200, 0, 0)])
    labels = [ODD_NAMES[number // 8] for number in range(32)]
    dataset = data.from_clips(poses, labels, channels="xyc", frame_rate=30)
    train(folder / "joint", dataset, "input.views=3")
    train(folder / "motion", dataset, "input.stream=bone_motion", "input.frame_sampling=crop", "input.normalise=range")
    (folder / "series.json").write_text(json.dumps({"members": ["joint", "motion"]}))
    model = folder / "1 it's.onnx"
    return export.export(folder, model).predictor, model, folder, poses


def test_an_ensemble_treats_flawed_and_foreign_clips_as_predict_does(ensemble):
    *exported, poses = ensemble
    gaps, unsure, wild = (poses[1].copy() for _ in range(3))
    gaps[3:6], unsure[5:9, 7, 2], wild[10, 6, :2] = np.nan, 0.01, 9999
    crowd = np.stack([np.broadcast_to(poses[1][:1] - (250, 0, 0), poses[1].shape), poses[1], poses[1] + (250, 0, 0)])
    clips = [*poses, gaps, unsure, wild, crowd, poses[1][:1], poses[1][:, :, [1, 0, 2]], 0 * poses[1]]
    expected = assert_as_predict(*exported, [({"skeleton": clip}, {}) for clip in clips])
    assert [prediction.label is None for prediction in expected[-7:]] == [False] * 4 + [True] * 3


def test_in_this_process_it_mends_notes_and_refuses(ensemble):
    written, _, folder, poses = ensemble
    module, full = loaded(written), training.Predictor(folder)
    predictor, gaps = module["Predictor"](), poses[1].copy()
    gaps[3:6, 5] = np.nan
    reordered = poses[2][:, [layouts.KINECT20.joint_names.index(name) for name in layouts.MSR20.joint_names]]
    clips = [*poses[:20], 0 * gaps, gaps, reordered]
    assert [p.label for p in predictor.predict_many(clips)] == [p.label for p in full.predict_many(clips)]
    assert predictor.notes == full.notes
    assert len(predictor.notes) == 2
    assert sorted(predictor.classes) == sorted(ODD_NAMES)
    for call, cause in [
        ((gaps[:, :17],), "has 17 joints"),
        (({"inertial": gaps},), "reads skeleton, not 'inertial'"),
        (("clip.csv",), "must be an array of numbers"),
        (([gaps[0], gaps[1, :17]],), "differ in shape"),
        ((gaps, [0, 1]), "one for each frame"),
    ]:
        with pytest.raises(module["InputError"], match=cause):
            predictor.predict(*call)


def test_it_is_a_command_and_holds_no_text_of_the_user_or_this_machine(ensemble, tmp_path):
    written, _, folder, poses = ensemble
    assert written.name == "model_1_it_s_predictor.py"
    assert not any(text in written.read_text(encoding="utf-8") for text in (*ODD_NAMES[1:], sys.prefix, str(folder)))
    np.savez(tmp_path / "clip.npz", skeleton=poses[9])
    command = partial(subprocess.run, capture_output=True, text=True, cwd=tmp_path)
    (result,) = json.loads(command([sys.executable, written, "clip.npz"]).stdout)
    assert (result["file"], result["label"]) == ("clip.npz", training.Predictor(folder).predict(poses[9]).label)
    refused = command([sys.executable, written, "gone.npy"])
    assert (refused.returncode, refused.stderr) == (2, "error: gone.npy: No such file or directory\n")


@pytest.mark.parametrize("recipe", ["maformer", "ucfformer"])
def test_the_general_recipes_are_served_with_clocks_and_missing_modalities(recipe, clips, tmp_path):
    run, model = tmp_path / "run", tmp_path / "model.onnx"
    training.train(training.load_recipe(recipe, [*BRIEF, "data.frame_rate=30"]), clips, run, quiet=True)
    written = export.export(run, model).predictor
    file = skeleton_files(clips)[5]
    sensors = np.loadtxt(str(file).replace("skeleton.npy", "inertial.csv"), delimiter=",", skiprows=1)
    clip = {"skeleton": np.load(file), "inertial": sensors}
    clip = {modality: clip[modality] for modality in training.Predictor(run).modalities}
    times, files = {m: np.linspace(0, 0.8, len(part)).round(4) for m, part in clip.items()}, {}
    for modality, part in clip.items():
        joints = [f"{joint}_{axis}" for joint in layouts.KINECT20.joint_names for axis in "xyz"]
        names = joints if modality == "skeleton" else training.Run.open(run).task.format.sensors
        files[modality] = tmp_path / f"{modality}.csv"
        rows = np.c_[times[modality], part.reshape(len(part), -1)]
        np.savetxt(files[modality], rows, delimiter=",", header=",".join(["time", *names]), comments="")
    parts = [{modality: part} for modality, part in clip.items()]
    calls = [(clip, times), (clip, {}), *((part, {}) for part in parts)]
    timed, untimed, *_ = assert_as_predict(written, model, run, calls, [files, clip, *parts])
    assert timed.probabilities != pytest.approx(untimed.probabilities, rel=1e-4)


def test_a_timeline_run_gives_the_spans_of_a_sliding_window(timeline_run, tmp_path):
    written = export.export(timeline_run, tmp_path / "model.onnx").predictor
    samples, truth = performance(9)
    holed, full = samples.copy(), training.Predictor(timeline_run)
    holed[100:160] = np.nan
    calls = [({"inertial": recording}, {}) for recording in (samples, holed)]
    results = run_alone(written.read_text(encoding="utf-8"), (tmp_path / "model.onnx").read_bytes(), calls)
    module = loaded(written)
    found = [*(result["spans"] for result in results), map(vars, module["Predictor"]().scan(samples[::2], fps=10))]
    assert [span["label"] for span in found[0]] == [label for label, _, _ in truth]
    for spans, (recording, fps) in zip(found, [(samples, None), (holed, None), (samples[::2], 10)], strict=True):
        expected = training.SlidingWindow(full, fps=fps).scan(recording)
        assert list(spans) == [
            vars(span) | {"confidence": pytest.approx(span.confidence, rel=1e-4)} for span in expected
        ]
    with pytest.raises(module["InputError"], match="give whole recordings to `scan`"):
        module["Predictor"]().predict(samples)


def test_a_predictor_that_disagrees_is_not_written(ensemble, tmp_path, monkeypatch):
    _, model, folder, _ = ensemble
    onnx, plain_inputs = pytest.importorskip("onnx"), skeleton.SkeletonTask.plain_inputs

    def traced_before(network, example, metadata):
        onnx.helper.set_model_props(proto := onnx.load(model), metadata)
        return proto.SerializeToString()

    monkeypatch.setattr(export, "_trace", traced_before)
    monkeypatch.setattr(
        skeleton.SkeletonTask,
        "plain_inputs",
        lambda task: {"skeleton": partial(plain_inputs(task)["skeleton"], stream="bone")},
    )
    with pytest.raises(InputError, match="differs from `predict`"):
        export.export(folder, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_other_files_are_neither_replaced_nor_served(ensemble, tmp_path):
    written, model, folder, _ = ensemble
    (tmp_path / "model_predictor.py").write_text("mine")
    for out in (tmp_path / "model.onnx", folder / "1-it-s.onnx"):
        with pytest.raises(InputError, match="is not the predictor of"):
            export.export(folder, out)
    with pytest.raises(InputError, match="not exported together"):
        run_alone(written.read_text(encoding="utf-8").replace('stamp = "', 'stamp = "0'), model.read_bytes(), [])


def test_copies_keep_their_meaning_where_two_modules_use_one_name():
    copied, names = bundle([as_unit, channel_name], ["numpy"]), {}
    exec(copied.source, names)
    assert {"_SPELLINGS", "_SPELLINGS_2"} <= names.keys()
    assert (names["as_unit"]("°/s"), names["channel_name"]("RotationRateX")) == ("deg/s", "gyro x")


def test_code_that_needs_another_library_is_not_copied():
    with pytest.raises(ImportError, match="needs scipy"):
        bundle([metrics.score], ["numpy"])


@pytest.mark.parametrize("width", [1, 3, 9, 41])
def test_sensors_are_smoothed_to_the_bit_as_by_scipy(width):
    """Runs record the hashes of resampled files."""
    rows = np.random.default_rng(0).normal(9.8, 3, (3, 20))
    np.testing.assert_array_equal(signals._running_mean(rows, width), uniform_filter1d(rows, width, mode="nearest"))
