"""UCFFormer through the loop, the evaluator, the predictor and the exporter."""

import csv
import itertools
import json
import re
import runpy
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from fastfusion import data, training
from fastfusion.data.sampling import video
from fastfusion.errors import InputError
from fastfusion.models.backbones import MAFormerBackbone, ResNet
from fastfusion.recipes.layers import shipped_recipes
from fastfusion.tasks import task_class
from fastfusion.tasks.multimodal import feed
from fastfusion.tasks.multimodal.presence import reveals_class
from fastfusion.training.engine.signals import Interrupted
from tests.data.files import ntu_pose, ntu_text, write
from tests.tiny_runs import before_step, same_weights, train_ucfformer, weights
from tests.videos import counting_frames, write_video


def rows_of(manifest):
    with manifest.open(newline="") as file:
        return list(csv.DictReader(file))


def write_manifest(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture(scope="module")
def filmed(clips, tmp_path_factory):
    """The manifest of the synthetic clips, each with a video of noise."""
    folder = shutil.copytree(clips, tmp_path_factory.mktemp("filmed") / "clips")
    rows, random = rows_of(folder / "manifest.csv"), np.random.default_rng(0)
    for row in rows:
        row["rgb"] = row["skeleton"].replace("_skeleton.npy", "_rgb.avi")
        write_video(
            folder / row["rgb"], random.integers(256, size=(6, 8, 8, 3), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
        )
    return write_manifest(folder / "manifest.csv", rows)


def without(filmed, name, modality, lacks):
    rows = [row | {modality: ""} if lacks(number, row) else row for number, row in enumerate(rows_of(filmed))]
    return write_manifest(filmed.with_name(name), rows)


@pytest.fixture(scope="module")
def sensors_run(clips, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "sensors"
    train_ucfformer(
        out, clips, "epochs=5", "min_steps_per_epoch=20", "input.steps=4", "optimizer.lr=0.01", "report=true"
    )
    return out


@pytest.fixture(scope="module")
def video_run(filmed, tmp_path_factory):
    """Three modalities, trained whole with temporal shift. A third of the clips lack the main one."""
    out, manifest = (
        tmp_path_factory.mktemp("runs") / "video",
        without(filmed, "some.csv", "rgb", lambda n, _: n % 3 == 0),
    )
    train_ucfformer(
        out,
        manifest,
        "data.modalities=[rgb,skeleton,inertial]",
        "model.rgb.frozen=false",
        "model.rgb.temporal_shift=true",
    )
    return out, manifest


def metrics_of(run):
    return json.loads((run / "metrics.json").read_text())


def test_the_general_recipe_takes_its_modalities_from_the_data_and_learns(sensors_run):
    scores = metrics_of(sensors_run)["test"]
    assert training.Predictor(sensors_run).modalities == ("skeleton", "inertial")
    assert scores["top1"] >= 0.75
    assert list(scores["ablations"]) == ["without skeleton", "without inertial"]
    assert all(ablated["loss"] != scores["loss"] for ablated in scores["ablations"].values())
    headings = re.findall(r"<h2>(.*?)</h2>", (sensors_run / "report.html").read_text())
    assert {"Features by class", "Features by modality"} <= set(headings)


def test_predict_equals_evaluate_on_whole_clips_and_on_those_that_lack_a_modality(video_run):
    run, manifest = video_run
    evaluation, predictor = training.evaluate(run, device="cpu"), training.Predictor(run, device="cpu")
    assert "11 of 32 clips lack rgb." in metrics_of(run)["notes"]
    rows = [row for row in rows_of(manifest) if row["split"] == "test"]
    for dropped, logits in [("", evaluation.logits), ("skeleton", evaluation.ablated_logits["without skeleton"])]:
        files = [{m: manifest.parent / row[m] for m in predictor.modalities if row[m] and m != dropped} for row in rows]
        expected = torch.tensor(logits).softmax(1).numpy()
        np.testing.assert_allclose(predictor.probabilities(files), expected, atol=1e-5)
        np.testing.assert_allclose(predictor.probabilities(files[:1]), expected[:1], atol=1e-5)


def test_prediction_leaves_no_frames_on_the_disk(video_run, tmp_path, monkeypatch):
    run, manifest = video_run
    monkeypatch.setenv("FASTFUSION_CACHE", str(tmp_path))
    assert training.Predictor(run).predict(next(manifest.parent.glob("*/*.avi"))).confidence > 0
    assert not list(tmp_path.iterdir())


def test_exports_to_onnx_with_a_mask_and_describes_each_input(video_run, tmp_path):
    assert training.export_onnx(video_run[0], tmp_path / "model.onnx") < 1e-4
    notes = (tmp_path / "model.onnx.md").read_text()
    assert all(text in notes for text in ("`mask` | bool | [batch, 3]", "### rgb", "### skeleton", "### inertial"))


def test_video_that_only_some_classes_have_is_withheld_from_every_score(filmed, tmp_path):
    first_classes = sorted({row["label"] for row in rows_of(filmed)})[:3]
    manifest = without(filmed, "telling.csv", "rgb", lambda _, row: row["label"] not in first_classes)
    results = train_ucfformer(tmp_path / "run", manifest)
    assert any("withheld from every score" in note for note in results["notes"])
    unfilmed = without(filmed, "unfilmed.csv", "rgb", lambda *_: True)
    scored, blind = (training.evaluate(tmp_path / "run", path, device="cpu") for path in (manifest, unfilmed))
    np.testing.assert_array_equal(scored.logits, blind.logits)
    np.testing.assert_array_equal(scored.logits, scored.ablated_logits["without rgb"])

    predictor, rows = training.Predictor(tmp_path / "run", device="cpu"), rows_of(manifest)
    files = [
        {m: manifest.parent / row[m] for m in predictor.modalities if row[m]} for row in rows if row["split"] == "test"
    ]
    with pytest.warns(UserWarning, match="withheld"):
        np.testing.assert_allclose(predictor.probabilities(files), torch.tensor(scored.logits).softmax(1), atol=1e-5)
    first, second = predictor.probabilities([clip["rgb"] for clip in files if "rgb" in clip][:2])
    assert not np.array_equal(first, second)  # a video alone is still used

    trusting = train_ucfformer(tmp_path / "trusting", manifest, "input.withhold_revealing=false")
    assert any("the scores profit" in note for note in trusting["notes"])
    assert trusting["test"]["loss"] != trusting["test"]["ablations"]["without rgb"]["loss"]

    complete = train_ucfformer(tmp_path / "complete", manifest, "data.complete_only=true")["test"]
    assert complete["clips"] == 3
    assert complete["loss"] != complete["ablations"]["without rgb"]["loss"]


def test_presence_reveals_the_class_only_when_it_follows_it():
    labels = np.arange(432) % 27
    assert reveals_class(labels < 5, labels)
    assert reveals_class(labels != 3, labels)
    assert not reveals_class((labels != 3) | (np.arange(432) > 7 * 27), labels)  # one session with a flat battery
    assert not reveals_class(np.ones(432, bool), labels)
    assert sum(reveals_class(np.random.default_rng(seed).random(432) < 0.8, labels) for seed in range(200)) == 0


def test_damaged_videos_are_all_named_before_training_and_skipped_only_on_request(filmed, tmp_path):
    folder = shutil.copytree(filmed.parent, tmp_path / "clips")
    damaged = [folder / row["rgb"] for row in rows_of(filmed)[1::20]]
    for path in damaged:
        path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError) as error:
        train_ucfformer(tmp_path / "run", folder / "manifest.csv")
    assert not (tmp_path / "run").exists()
    notes = " ".join(train_ucfformer(tmp_path / "run", folder / "manifest.csv", "data.skip_damaged=true")["notes"])
    assert all(str(path) in str(error.value) and str(path) in notes for path in damaged)


def test_frozen_features_are_computed_once_for_all_epochs_and_later_runs(filmed, sensors_run, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTFUSION_CACHE", str(tmp_path / "cache"))
    seen = []
    for kind in (ResNet, MAFormerBackbone):
        monkeypatch.setattr(kind, "forward", lambda self, x, run=kind.forward: seen.append(len(x)) or run(self, x))
    frozen = (
        "epochs=2",
        "input.dropout=0",
        f"model.backbones_from={sensors_run}",
        "model.skeleton.frozen=true",
        "data.modalities=[rgb,skeleton]",
    )
    shown = Counter()
    for module in (feed, video):
        monkeypatch.setattr(module, "tracked", lambda items, total, text: shown.update({text: total}) or items)
    train_ucfformer(tmp_path / "first", filmed, *frozen)
    assert sum(seen) == 2 * 32
    assert shown.keys() == {"Decoding videos", "Computing rgb features", "Computing skeleton features"}
    train_ucfformer(tmp_path / "again", filmed, *frozen)
    train_ucfformer(tmp_path / "alone", filmed, "data.modalities=[rgb]")
    train_ucfformer(tmp_path / "other", filmed, *frozen, "model.fusion=sequential")
    assert sum(seen) == 2 * 32
    assert same_weights(tmp_path / "first", tmp_path / "again")
    source, result = weights(sensors_run), weights(tmp_path / "other")
    assert all(torch.equal(source[name], result[name]) for name in source if name.startswith("backbones.skeleton"))
    train_ucfformer(tmp_path / "resized", filmed, *frozen, "input.rgb.size=36")
    assert sum(seen) == 3 * 32


def test_a_resumed_run_repeats_every_crop_flip_and_dropped_modality(filmed, tmp_path, monkeypatch):
    settings = ("model.rgb.frozen=false", "input.dropout=0.5", "input.rgb.flip=0.5")
    train_ucfformer(tmp_path / "unbroken", filmed, *settings)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        before_step(patch, 0, lambda _: signal.raise_signal(signal.SIGINT))
        train_ucfformer(tmp_path / "resumed", filmed, *settings)
    train_ucfformer(tmp_path / "resumed", filmed, *settings, resume=True)
    assert same_weights(tmp_path / "unbroken", tmp_path / "resumed")


@pytest.mark.gpu
def test_graphed_and_eager_steps_agree_while_modalities_come_and_go(filmed, tmp_path):
    settings = ("device=cuda", "precision=float32", "epochs=3", "min_steps_per_epoch=8", "optimizer.lr=1e-5")
    settings += ("model.rgb.frozen=false", "input.dropout=0.7")
    graphed, eager = (
        train_ucfformer(tmp_path / flag, filmed, *settings, f"cuda_graph={flag}") for flag in ("true", "false")
    )
    np.testing.assert_allclose(*([row["loss"] for row in run["history"]] for run in (graphed, eager)), rtol=5e-3)


def test_the_example_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", "--epochs", "4"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_ucfformer.py"))
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) > 50


def test_fine_tunes_onto_other_classes(sensors_run, filmed, tmp_path):
    kept = sorted({row["label"] for row in rows_of(filmed)})[-2:]
    manifest = write_manifest(
        filmed.with_name("two.csv"), [r | {"rgb": ""} for r in rows_of(filmed) if r["label"] in kept]
    )
    results = train_ucfformer(tmp_path, manifest, f"init_from={sensors_run}", "input.steps=4", "optimizer.lr=1e-6")
    assert results["test"]["top1"] == 1
    assert training.Run.open(tmp_path).task.facts["inertial"] == training.Run.open(sensors_run).task.facts["inertial"]


@pytest.mark.parametrize(
    ("key", "setting", "message"),
    [
        ("model.backbones_from", "input.skeleton.stream=bone", 'input.skeleton.stream = "joint"'),
        ("model.backbones_from", "model.inertial.hidden=4", "model.inertial.hidden = 8, not 4"),
        ("init_from", "input.inertial.stride=9", "input.inertial.stride = 1, not 9"),
        ("init_from", "model.heads=4", "model.heads = 2"),
        ("init_from", "data.modalities=[inertial,skeleton]", r'data\.modalities = \["skeleton", "inertial"\], not'),
    ],
)
def test_another_runs_weights_are_refused_under_other_settings(sensors_run, clips, tmp_path, key, setting, message):
    with pytest.raises(InputError, match=message):
        train_ucfformer(tmp_path, clips, f"{key}={sensors_run}", "input.steps=4", setting)


def test_another_runs_weights_are_refused_for_its_sensors_in_another_order_or_unit(tmp_path):
    def tables(name, header):
        for clip, samples in enumerate(np.random.default_rng(list(name.encode())).normal(size=(12, 60, 3))):
            rows = [header, *(",".join(map(str, sample)) for sample in samples)]
            write(tmp_path / name / ("sit", "wave")[clip % 2] / f"{clip}.csv", "\n".join(rows))
        return tmp_path / name

    train_ucfformer(tmp_path / "base", tables("first", "acc_x (g),acc_y (g),acc_z (g)"))
    reordered = tables("reordered", "acc_z (g),acc_y (g),acc_x (g)")
    for clips in (reordered, tables("metric", "acc_x (m/s²),acc_y (m/s²),acc_z (m/s²)")):
        for key in ("init_from", "model.backbones_from"):
            with pytest.raises(InputError, match=r"was trained on the channels acc.x in g, .* but this data has"):
                train_ucfformer(tmp_path / "refused", clips, f"{key}={tmp_path / 'base'}")
    tuning = f"init_from={tmp_path / 'base'}"
    assert train_ucfformer(tmp_path / "tuned", reordered, tuning, "data.sensor_columns=[acc_x,acc_y,acc_z]")["test"]
    assert train_ucfformer(tmp_path / "moved", tables("other", "gyro_x,gyro_y,gyro_z"), tuning)["test"]


def test_settings_that_leave_the_weights_their_meaning_may_change(sensors_run, clips, tmp_path):
    free = ("model.contrastive_weight=1", "model.rgb.architecture=resnet34", "input.skeleton.scale=0")
    train_ucfformer(tmp_path, clips, f"init_from={sensors_run}", "input.steps=4", *free, "optimizer.lr=1e-12")
    torch.testing.assert_close(weights(tmp_path)["hidden.weight"], weights(sensors_run)["hidden.weight"])


def test_clips_that_borrowed_backbones_trained_on_are_not_scored(sensors_run, clips, tmp_path):
    subjects = sorted({row["subject"] for row in rows_of(clips / "manifest.csv")})[-2:]  # it trained on the first
    results = train_ucfformer(tmp_path, clips, f"model.backbones_from={sensors_run}", f"data.test_subjects={subjects}")
    assert results["test"]["clips"] == 8


def test_a_window_slides_over_a_recording_with_video(video_run):
    run, manifest = video_run
    row = next(row for row in rows_of(manifest) if row["rgb"])
    files = {modality: manifest.parent / row[modality] for modality in ("rgb", "skeleton")}
    slider = training.SlidingWindow(training.Predictor(run), window=20, stride=20)
    filmed, unfilmed = ([span.confidence for span in slider.scan(r)] for r in (files, {"skeleton": files["skeleton"]}))
    assert len(filmed) == len(unfilmed) > 1
    assert filmed != unfilmed


def test_sensors_train_without_the_video_extra_and_video_asks_for_it(clips, filmed, tmp_path, monkeypatch):
    for module in ("cv2", "timm"):
        monkeypatch.setitem(sys.modules, module, None)
    assert train_ucfformer(tmp_path / "inertial", clips, "data.modalities=[inertial]")["test"]["clips"] == 8
    with pytest.raises(InputError, match="'video' extra"):
        train_ucfformer(tmp_path / "video", filmed)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.skeleton.frozen=true", "model.backbones_from"),
        ("input.inertial.window=20", "at least 33"),
        ("model.inertial.architecture=deepconvlstm", "set input.inertial.overview=0"),
        ("model.inertial.classic=true", 'unless architecture is "deepconvlstm"'),
        ("input.inertial.overview=6", "a multiple of 4"),
        ("model.heads=3", "must divide"),
        ("data.modalities=[skeleton,rgb]", "no training clip has rgb"),
    ],
)
def test_settings_that_cannot_work_are_refused(clips, tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        train_ucfformer(tmp_path, clips, setting)


def test_long_clips_get_wider_strides_so_that_the_windows_cover_them():
    dataset = data.synthetic(subjects=2, trials=1)
    recipe = training.load_recipe("ucfformer", ["input.steps=2", "input.skeleton.window=4"])
    task = task_class("ucfformer").for_dataset(recipe, dataset, dataset.splits["train"])
    assert 0 <= 2 * 4 * task.sampling.skeleton.stride - task.facts["clip_lengths"]["skeleton"] < 8


@pytest.mark.parametrize("name", [name for name in shipped_recipes() if name.startswith("ucfformer")])
def test_each_shipped_recipe_trains(name, filmed, tmp_path):
    assert np.isfinite(
        train_ucfformer(tmp_path, filmed, "data.split=none", "batch_size=24", recipe=name)["test"]["loss"]
    )


def test_the_maformer_backbone_trains_and_exports(clips, tmp_path):
    train_ucfformer(tmp_path / "run", clips, "input.dropout=0.5", recipe="ucfformer-utd")
    assert isinstance(training.Run.open(tmp_path / "run").build_model().backbones["skeleton"], MAFormerBackbone)
    pytest.importorskip("onnxruntime")
    assert training.export_onnx(tmp_path / "run", tmp_path / "model.onnx") < 1e-4
    with pytest.raises(InputError, match="does not suit maformer"):
        train_ucfformer(tmp_path / "narrow", clips, "model.skeleton.widths=[8]", recipe="ucfformer-utd")


def test_ntu_trains_on_two_persons_and_the_videos_beside_the_skeletons(tmp_path):
    random, folder = np.random.default_rng(0), tmp_path / "ntu"
    for camera, performer, action in itertools.product((1, 2), (1, 3), (1, 60)):
        name = f"S001C{camera:03}P{performer:03}R001A{action:03}"
        frames = [{body: ntu_pose(random) for body in range(1 + (action == 60))} for _ in range(14)]
        write(folder / f"{name}.skeleton", ntu_text(frames))
        write_video(folder / f"{name}_rgb.avi", counting_frames(14))
    scores = train_ucfformer(tmp_path / "run", folder, "batch_size=2", recipe="ucfformer-ntu")["test"]
    assert (scores["clips"], list(scores["ablations"])) == (4, ["without rgb", "without skeleton"])
    assert training.Run.open(tmp_path / "run").task.example_inputs(1)["skeleton"].shape == (1, 2, 3, 15, 25, 2)


def test_utd_mhads_partial_video_is_found_to_reveal_the_class(real_data):
    dataset = data.load(real_data / "utd-mhad")
    task = task_class("ucfformer").for_dataset(
        training.load_recipe("ucfformer-utd-paper"), dataset, dataset.splits["train"]
    )
    assert (task.modalities, task.facts["revealing"]) == (("rgb", "skeleton", "inertial"), ["rgb"])
