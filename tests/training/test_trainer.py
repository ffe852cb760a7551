import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastfusion import data, training
from fastfusion.errors import InputError
from fastfusion.runs.folder import claimed
from fastfusion.training.engine.learner import Learner
from tests.tiny_runs import same_weights, skeleton_files, train, weights


def split_names(folder):
    splits = json.loads((folder / "split.json").read_text())["splits"]
    return {split: {name for _, name, *_ in rows} for split, rows in splits.items()}


def test_a_run_learns_and_leaves_its_folder(trained):
    results = json.loads((trained / "metrics.json").read_text())
    assert results["test"]["top1"] >= 0.5  # chance is 1 in 8
    assert results["history"][-1]["loss"] < results["history"][0]["loss"] / 2
    assert {path.name for path in trained.glob("[!.]*")} == {
        "recipe.toml",
        "model.safetensors",
        "metrics.json",
        "split.json",
        "tensorboard",
    }
    events = EventAccumulator(str(trained / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in results["history"]])


def test_the_saved_recipe_repeats_the_run(clips, tmp_path):
    train(tmp_path / "first", clips, "seed=3")
    training.train(tmp_path / "first" / "recipe.toml", None, tmp_path / "again", quiet=True)
    assert same_weights(tmp_path / "first", tmp_path / "again")


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_with_other_files_is_never_used(resume, clips, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        train(tmp_path, clips, resume=resume)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


@pytest.mark.parametrize("name", ["recipe.toml", "split.json"])
def test_a_users_file_is_not_taken_for_a_runs(name, clips, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError):
        train(tmp_path, clips, resume=True)
    assert (tmp_path / name).read_text() == "{}"


def test_a_finished_run_is_neither_overwritten_nor_trained_again(trained, clips):
    stamp = (trained / "model.safetensors").stat().st_mtime_ns
    with pytest.raises(InputError, match="already holds a run"):
        train(trained, clips)
    results = training.train(trained / "recipe.toml", None, trained, resume=True, quiet=True)
    assert results == json.loads((trained / "metrics.json").read_text())
    assert (trained / "model.safetensors").stat().st_mtime_ns == stamp


@pytest.mark.parametrize("lost", ["metrics.json", "split.json"])
def test_resuming_never_replaces_a_trained_model(lost, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns(lost))
    stamp = (folder / "model.safetensors").stat().st_mtime_ns
    with pytest.raises(InputError):
        training.train(trained / "recipe.toml", None, folder, resume=True, quiet=True)
    assert (folder / "model.safetensors").stat().st_mtime_ns == stamp


def test_two_trainings_cannot_share_a_folder(clips, tmp_path):
    with claimed(tmp_path), pytest.raises(InputError, match="another process"):
        train(tmp_path, clips, resume=True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.widths=[20]", "multiple of"),
        ("data.test_subjects=[nobody]", "no subject nobody"),
        ("init_from=/no/such/run", "no such run folder"),
        ("device=cuda:99", "not available"),
        ("data.modalities=inertial", "reads skeletons"),
        ("device=gpu", "unknown device"),
    ],
)
def test_a_refused_run_leaves_no_folder_in_the_way(override, message, clips, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "run", clips, override)
    assert not (tmp_path / "run").exists()


def test_validation_takes_whole_training_subjects_and_chooses_the_epoch(clips, tmp_path):
    results = train(tmp_path, clips, "validation=0.3", "epochs=6", "optimizer.schedule=constant", "precision=float32")
    names, manifest = split_names(tmp_path), training.evaluate(tmp_path).selection.dataset
    subjects = [{manifest.subjects[manifest.names.index(name)] for name in part} for part in names.values()]
    assert all(subjects)
    assert sum(map(len, subjects)) == len(set.union(*subjects)) == 4
    best = max(results["history"], key=lambda row: (row["validation_top1"], -row["validation_loss"]))
    assert results["train"]["kept_epoch"] == best["epoch"]
    assert results["validation"]["loss"] == pytest.approx(best["validation_loss"], rel=1e-3)


def test_an_earlier_epoch_is_kept_when_training_later_goes_wrong(clips, tmp_path, monkeypatch):
    original = Learner.step

    def sabotaged(self, fetched, labels, number, rate):
        if number == 12:
            self.model.classifier.bias.data[0] = 1000
        return original(self, fetched, labels, number, rate)

    monkeypatch.setattr(Learner, "step", sabotaged)
    results = train(tmp_path, clips, "validation=0.3", "min_steps_per_epoch=6")
    assert results["train"]["kept_epoch"] < 3
    assert weights(tmp_path)["classifier.bias"].max() < 100


def test_the_test_clips_have_no_influence_on_the_weights(clips, tmp_path):
    train(tmp_path / "plain", clips, "validation=0.3")
    changed = shutil.copytree(clips, tmp_path / "changed")
    dataset = training.evaluate(tmp_path / "plain").selection.dataset
    test_subjects = set(dataset.subjects[dataset.splits["test"]])
    for row in pd.read_csv(changed / "manifest.csv", dtype=str).itertuples():
        if row.subject in test_subjects:
            np.save(changed / row.skeleton, np.load(changed / row.skeleton)[::-1])
    results = train(tmp_path / "other", changed, "validation=0.3")
    assert same_weights(tmp_path / "plain", tmp_path / "other")
    assert results["test"] != json.loads((tmp_path / "plain" / "metrics.json").read_text())["test"]


def test_a_test_subject_cannot_validate(clips, tmp_path):
    subject = pd.read_csv(clips / "manifest.csv", dtype=str).subject[0]
    with pytest.raises(InputError, match="no training clips to validate on"):
        train(tmp_path, clips, f"data.test_subjects={subject}", f"data.validation_subjects={subject}")


def test_copies_of_training_clips_are_reported_and_scored_apart(clips, tmp_path):
    copied = shutil.copytree(clips, tmp_path / "clips")
    manifest = pd.read_csv(copied / "manifest.csv", dtype=str)
    tested, other = manifest.subject.unique()[:2]
    shutil.copy(*(copied / manifest.skeleton[manifest.subject == subject].iloc[0] for subject in (other, tested)))
    results = train(tmp_path / "run", copied, f"data.test_subjects={tested}")
    assert "1 of the 8 test clips are exact copies of training clips." in results["notes"]
    assert (results["test"]["clips"], results["test"]["without_duplicates"]["clips"]) == (8, 7)


def test_the_weight_average_is_what_gets_saved(clips, tmp_path, monkeypatch):
    seen, original = [], Learner.step

    def recording(self, *arguments):
        if not seen:
            seen.append(self.model.classifier.weight.detach().clone())
        figures = original(self, *arguments)
        seen.append(self.model.classifier.weight.detach().clone())
        return figures

    monkeypatch.setattr(Learner, "step", recording)
    train(tmp_path, clips, "weight_average=0.3", "min_steps_per_epoch=4")
    expected = seen[0]
    for step, weight in enumerate(seen[1:]):
        expected = expected.lerp(weight, 1 - min(0.3, (1 + step) / (10 + step)))
    torch.testing.assert_close(weights(tmp_path)["classifier.weight"], expected)
    assert not torch.equal(expected, seen[-1])


def test_milestones_that_the_run_never_reaches_are_named(clips, tmp_path):
    results = train(tmp_path, clips, "epochs=2", "optimizer.schedule=step", "optimizer.milestones=1,2,9")
    assert "The run ends before the rate falls at the optimizer.milestones 2, 9." in results["notes"]
    assert [row["lr"] for row in results["history"]] == pytest.approx([0.1, 0.01])


def test_label_smoothing_changes_the_training(clips, tmp_path):
    for share in ("0", "0.2"):
        train(tmp_path / share, clips, f"label_smoothing={share}")
    assert not same_weights(tmp_path / "0", tmp_path / "0.2")


class TestFineTuning:
    @pytest.fixture
    def new_classes(self, clips, tmp_path):
        """Two classes that the source run knows, and one under a new name."""
        for source, name in zip(
            sorted(p for p in clips.iterdir() if p.is_dir())[5:], (None, None, "a new one"), strict=True
        ):
            folder = tmp_path / "new" / (name or source.name)
            folder.mkdir(parents=True)
            for file in source.glob("*_skeleton.npy"):
                shutil.copy(file, folder)
        assert len(skeleton_files(tmp_path / "new")) == 12
        return tmp_path / "new"

    def test_it_keeps_the_body_and_the_rows_of_known_classes(self, trained, new_classes, tmp_path):
        settings = (f"init_from={trained}", "model.joint_embedding=true", "optimizer.lr=1e-12", "data.channels=xyz")
        train(tmp_path / "tuned", new_classes, *settings)
        source, tuned = training.Run.open(trained), training.Run.open(tmp_path / "tuned")
        assert tuned.weights["classifier.weight"].shape == (3, 16)
        torch.testing.assert_close(tuned.weights["joint_embedding"], source.weights["joint_embedding"])
        for row, name in zip(tuned.weights["classifier.weight"], tuned.task.classes, strict=True):
            matches = [
                c
                for c, old in zip(source.task.classes, source.weights["classifier.weight"], strict=True)
                if torch.allclose(old, row)
            ]
            assert matches == ([] if name == "a new one" else [name])

    def test_another_skeleton_is_refused(self, trained, new_classes, tmp_path):
        for file in skeleton_files(new_classes):
            np.save(file, np.load(file)[:, :17])
        with pytest.raises(InputError, match=r"data\.skeleton\.parents = "):
            train(tmp_path / "tuned", new_classes, f"init_from={trained}", "model.joint_embedding=true")

    def test_clips_that_any_ancestor_learned_from_are_never_scored(self, trained, clips, new_classes, tmp_path):
        settings = ("model.joint_embedding=true", "epochs=1")
        elsewhere = data.write_synthetic(tmp_path / "elsewhere", subjects=2, trials=1, seed=5)
        train(tmp_path / "child", elsewhere, f"init_from={trained}", *settings)
        results = train(
            tmp_path / "grandchild", clips, f"init_from={tmp_path / 'child'}", *settings, "data.test_subjects=1,4"
        )
        assert results["test"]["clips"] == 8
        selection = training.evaluate(tmp_path / "grandchild").selection
        assert set(selection.dataset.subjects[selection.clips]) == {"4"}
        assert "Left out 8 of 16 test clips" in selection.notes[0]

    @pytest.mark.parametrize(
        ("setting", "message"),
        [
            ("model.widths=32", "model.widths"),
            ("model.position=none", "model.position"),
            ("input.stream=bone", 'input.stream = "joint", not "bone"'),
        ],
    )
    def test_settings_that_give_the_weights_another_meaning_are_refused(
        self, setting, message, trained, clips, tmp_path
    ):
        with pytest.raises(InputError, match=message):
            train(tmp_path, clips, f"init_from={trained}", "model.joint_embedding=true", setting)
