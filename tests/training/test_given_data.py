import dataclasses

import numpy as np
import pytest

from fastfusion import data, training
from fastfusion.errors import InputError
from tests.tiny_runs import same_weights, skeleton_files, tiny, train


def in_memory(clips, **options):
    files = skeleton_files(clips)
    subjects = [number % 4 for number in range(len(files))]
    return data.from_clips([np.load(file) for file in files], [file.parent.name for file in files], subjects, **options)


def test_a_loaded_dataset_gives_the_run_that_its_path_gives(clips, tmp_path):
    by_path, loaded = train(tmp_path / "path", clips), train(tmp_path / "loaded", data.load(clips))
    assert same_weights(tmp_path / "path", tmp_path / "loaded")
    assert (tmp_path / "path/split.json").read_text() == (tmp_path / "loaded/split.json").read_text()
    assert training.evaluate(tmp_path / "loaded").scores() == loaded["test"] == by_path["test"]


def test_a_dataset_keeps_the_splits_that_it_has(clips, tmp_path):
    dataset = in_memory(clips).with_test_split(0.5, seed=1)
    results = train(tmp_path, dataset, "epochs=1")
    assert (results["train"]["clips"], results["test"]["clips"]) == (16, 16)
    assert training.evaluate(tmp_path, dataset).selection.clips.tolist() == dataset.splits["test"].tolist()
    with pytest.raises(InputError, match="needs data"):  # and not the synthetic data of the recipe
        training.evaluate(tmp_path)
    with pytest.raises(InputError, match="cleaned in another way"):
        training.evaluate(tmp_path, in_memory(clips, channels="xy"))


def test_arrays_train_streams_and_resume(clips, tmp_path):
    dataset = in_memory(clips)
    results = train(tmp_path, dataset, "epochs=1", streams=True)
    assert results["test"]["clips"] == 8
    assert train(tmp_path, dataset, "epochs=1", streams=True, resume=True) == results
    with pytest.raises(InputError, match="the clips: its clips or their split changed"):
        train(
            tmp_path, dataclasses.replace(dataset, labels=dataset.labels[::-1]), "epochs=1", streams=True, resume=True
        )


def test_an_ablation_is_scored_on_the_datasets_own_split(clips, tmp_path):
    dataset = data.load(clips)
    dataset = dataclasses.replace(dataset, splits=dataset.splits | {"test": dataset.splits["test"][:3]})
    results = training.ablate(tiny("epochs=1"), dataset, tmp_path, ["input.frames=12"], seeds=1, quiet=True)
    assert [row["clips"] for row in results["table"]] == [3, 3]


def test_clips_without_the_recipes_modality_are_left_out(clips, tmp_path):
    files = skeleton_files(clips)
    parts = [{"skeleton": file, "inertial": np.random.default_rng(0).normal(size=(50, 3))} for file in files]
    del parts[0]["skeleton"]
    results = train(tmp_path, data.from_clips(parts, [file.parent.name for file in files]), "data.test_share=0")
    assert results["train"]["clips"] == 31


def test_what_cannot_be_used_is_named(clips, tmp_path):
    clip = np.load(skeleton_files(clips)[0])
    with pytest.raises(InputError, match=r'not read with the recipe\'s data.channels = "xy"'):
        train(tmp_path, in_memory(clips), "data.channels=xy")
    with pytest.raises(InputError, match="files of whole recordings"):
        train(tmp_path, in_memory(clips), "timeline.enabled=true")
    with pytest.raises(InputError, match="a path or a Dataset, not ndarray"):
        train(tmp_path, clip)
    for labels, cause in [([1], "2 clips, but 1 label"), ([1, np.nan], "clip 1: has no label"), (np.eye(2), "a row")]:
        with pytest.raises(InputError, match=cause):
            data.from_clips([clip, clip], labels)
