import json
import shutil

import numpy as np
import pandas as pd
import pytest

from fastfusion import data, training
from fastfusion.errors import InputError
from tests.tiny_runs import train, train_ucfformer


def test_evaluate_repeats_the_figures_of_training(trained):
    assert training.evaluate(trained).scores() == json.loads((trained / "metrics.json").read_text())["test"]


def test_after_clips_are_added_no_training_clip_is_scored(clips, tmp_path):
    """Adding clips moves an automatic split, which would otherwise put training clips in the test set."""
    folder = shutil.copytree(clips, tmp_path / "clips", ignore=shutil.ignore_patterns("*.csv"))
    results = train(tmp_path / "run", folder, "data.channels=xyz")
    tested = set(training.evaluate(tmp_path / "run").selection.names)
    for number, file in enumerate(sorted(folder.glob("*/*.npy"))[:5]):
        np.save(file.with_name(f"added_subject9_trial{number}.npy"), np.load(file)[::2])
    selection = training.evaluate(tmp_path / "run").selection
    assert {name for name in selection.names if "added_" not in name} == tested
    assert len(selection.names) == len(tested) + 5
    assert f"Left out {results['train']['clips']} clips that the run trained or validated on." in selection.notes


def test_other_data_is_matched_by_class_name(trained, tmp_path):
    fresh = data.write_synthetic(tmp_path / "fresh", subjects=2, trials=1, seed=7)
    classes = training.Run.open(trained).task.classes
    for name in classes[-2:]:
        shutil.copytree(fresh / name, tmp_path / "two" / name, ignore=shutil.ignore_patterns("*.csv"))
    evaluation = training.evaluate(trained, tmp_path / "two")
    assert [row["truth"] for row in evaluation.predictions()] == sorted(classes[-2:] * 2)
    (tmp_path / "two" / classes[-1]).rename(tmp_path / "two" / "juggle")
    with pytest.raises(InputError, match="class 'juggle'"):
        training.evaluate(trained, tmp_path / "two")


def test_a_run_without_validation_clips_says_so(trained):
    with pytest.raises(InputError, match="no validation clips"):
        training.evaluate(trained, split="validation")


def test_an_ablation_of_a_mixed_ensemble_hides_the_modality_from_every_member(trained, clips, tmp_path):
    train_ucfformer(tmp_path, clips)
    alone, together = training.evaluate(tmp_path), training.evaluate([tmp_path, trained])
    np.testing.assert_allclose(together.ablated_logits["without skeleton"], alone.ablated_logits["without skeleton"])
    expected = (alone.ablated_logits["without inertial"] + 0.6 * training.evaluate(trained).logits) / 1.6
    np.testing.assert_allclose(together.ablated_logits["without inertial"], expected, atol=1e-5)


def test_training_clips_are_recognised_by_any_of_their_modalities(clips, tmp_path):
    train_ucfformer(tmp_path / "run", clips)
    manifest = pd.read_csv(clips / "manifest.csv").drop(columns=["skeleton", "split"])
    manifest.assign(inertial=[clips / file for file in manifest.inertial]).to_csv(tmp_path / "sensor.csv", index=False)
    assert training.evaluate(tmp_path / "run", tmp_path / "sensor.csv").scores()["clips"] == 8
