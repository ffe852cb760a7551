import numpy as np
import pytest

from fastfusion import data


@pytest.fixture(scope="module")
def dataset():
    return data.synthetic()


def test_it_says_what_it_is_and_tests_on_new_performers(dataset):
    assert (len(dataset), len(dataset.classes), dataset.modalities) == (192, 8, ("skeleton", "inertial"))
    assert set(dataset.subjects[dataset.splits["test"]]) == {"7", "8"} and "synthetic" in dataset.notes[0]
    assert len(set(dataset.digests())) == 192


def test_the_actions_can_be_told_apart(dataset):
    spread = (
        data.SkeletonSampler(dataset, data.Sampling(stream="bone"))(range(192)).std(2).norm(dim=1).flatten(1).numpy()
    )
    train, test = dataset.splits["train"], dataset.splits["test"]
    nearest = np.linalg.norm(spread[test, None] - spread[train], axis=-1).argmin(1)
    assert (dataset.labels[train][nearest] == dataset.labels[test]).mean() > 0.9


def test_the_sensor_feels_gravity_at_rest_and_follows_the_wrist(dataset):
    bow, wave = (dataset.inertial[dataset.names.index(f"{name}/subject1_trial1")][0, :, 0] for name in ("bow", "wave"))
    assert abs(np.median(np.linalg.norm(bow[:, :3], axis=1)) - 1) < 0.15
    assert np.abs(wave[:, 3:]).max() > 2 * np.abs(bow[:, 3:]).max()


def test_written_files_hold_the_same_clips(tmp_path):
    generated, loaded = data.synthetic(2, 1, seed=5), data.load(data.write_synthetic(tmp_path, 2, 1, seed=5))
    assert np.array_equal(loaded.digests(), generated.digests())
    assert np.array_equal(loaded.inertial.values, generated.inertial.values)
    assert not np.array_equal(generated.digests(), data.synthetic(2, 1, seed=6).digests())
