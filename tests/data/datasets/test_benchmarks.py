import io
import json
import shutil
import zipfile

import numpy as np
import pytest
from scipy.io import loadmat, savemat

from fastfusion import data
from fastfusion.errors import InputError
from tests.data.files import same_clips, write


@pytest.fixture
def utd(tmp_path):
    random = np.random.default_rng(0)
    for name in ("a1_s1_t1", "a1_s2_t1", "a10_s7_t1", "a10_s8_t1"):
        savemat(write(tmp_path / "Skeleton" / f"{name}_skeleton.mat", b""), {"d_skel": random.normal(2, 1, (20, 3, 5))})
        savemat(write(tmp_path / "Inertial" / f"{name}_inertial.mat", b""), {"d_iner": random.normal(size=(9, 6))})
    write(tmp_path / "RGB" / "a1_s2_t1_color.avi", b"RIFF")
    return tmp_path


def test_utd_mhad_reverses_the_spine_and_splits_by_subject(utd):
    dataset, recorded = data.load(utd), loadmat(utd / "Skeleton/a1_s1_t1_skeleton.mat")["d_skel"].astype(np.float32)
    assert dataset.classes == ("swipe_left", "circle_counter_clockwise")
    assert np.array_equal(dataset.skeleton[0][0, 2, :5], recorded[[3, 2, 1, 0, 4], :, 2])
    assert dataset.splits["train"].tolist() == [0, 2] and dataset.has("rgb").tolist() == [False, True, False, False]
    sides = data.load(utd, split="6-1-1").splits
    assert {side: clips.tolist() for side, clips in sides.items()} == {"train": [0, 1], "val": [2], "test": [3]}


def test_utd_mhad_modalities_can_be_chosen(utd):
    write(utd / "Inertial" / "a10_s8_t1_inertial.mat", b"damaged")
    assert data.load(utd, modalities=["skeleton"]).modalities == ("skeleton",)
    complete = data.load(utd, complete_only=True)
    assert (complete.names, complete.classes) == (["a1_s2_t1"], ("swipe_left",))
    with pytest.raises(InputError, match=r"a10_s8_t1_inertial\.mat: not a readable MATLAB file"):
        data.load(utd)
    with pytest.raises(InputError, match="no split 'xsub'; it has odd-even, 6-1-1"):
        data.load(utd, split="xsub")


def test_an_archive_beside_its_unpacked_folder_adds_nothing(utd):
    before = data.load(utd)
    shutil.make_archive(utd / "Skeleton", "zip", utd, "Skeleton")
    assert same_clips(data.load(utd), before)
    shutil.rmtree(utd / "Skeleton")
    assert same_clips(data.load(utd), before)
    write(utd / "downloads" / "statistics" / "names.txt", "unrelated")
    (utd / "Skeleton.zip").rename(utd / "downloads" / "Skeleton.zip")
    assert len(data.load(utd / "downloads")) == 4


def test_numbered_folders_could_be_classes_or_parts_so_the_user_is_asked(utd, tmp_path_factory):
    parts = tmp_path_factory.mktemp("parts")
    for file in (utd / "Skeleton").iterdir():
        write(parts / ("1" if "a1_" in file.name else "2") / file.name, file.read_bytes())
    with pytest.raises(InputError, match=r"folders 1, 2 could be classes, or parts.*data\.split"):
        data.load(parts)
    assert data.load(parts, split="odd-even").classes == data.load(utd).classes


def test_benchmark_files_in_a_users_own_classes_keep_those_classes(utd, tmp_path_factory):
    own = tmp_path_factory.mktemp("own")
    for file in (utd / "Skeleton").iterdir():
        write(own / ("good" if "a1_" in file.name else "bad") / file.name, file.read_bytes())
    assert data.load(own).classes == ("bad", "good")


@pytest.mark.parametrize("content", ["{", "[]", '{"skeletons": [[1], [1, 2]]}', '{"skeletons": "a"}', "[" * 10**5])
def test_a_damaged_nw_ucla_clip_is_named(tmp_path, content):
    write(tmp_path / "a01_s01_e00_v01.json", json.dumps({"skeletons": np.arange(60).reshape(1, 20, 3).tolist()}))
    write(tmp_path / "a01_s01_e00_v03.json", content)
    with pytest.raises(InputError, match=r"1 damaged file.*v03\.json"):
        data.load(tmp_path)


def test_real_utd_mhad(real_data):
    dataset = data.load(real_data / "utd-mhad")
    assert (len(dataset.splits["train"]), len(dataset.splits["test"]), len(dataset.classes)) == (431, 430, 27)
    assert [dataset.has(modality).sum() for modality in data.MODALITIES] == [861, 861, 160]
    assert np.percentile(dataset.skeleton.frames, [0, 50, 100]).tolist() == [41, 67, 125]
    assert np.percentile(dataset.inertial.frames, [0, 50, 100]).tolist() == [107, 177, 326]
    heights = dataset.skeleton[0][0, 0, :4, 1]
    assert (np.diff(heights) > 0).all() and not dataset.anomalies and not len(dataset.copies_of_training_clips())
    with zipfile.ZipFile(real_data / "utd-mhad/Inertial.zip") as archive:
        recorded = loadmat(io.BytesIO(archive.read("Inertial/a1_s1_t1_inertial.mat")))["d_iner"]
    assert np.array_equal(dataset.inertial[0][0, :, 0], recorded.astype(np.float32))


def test_real_nw_ucla_and_its_copied_test_clips(real_data):
    dataset = data.load(real_data / "nw-ucla")
    assert (len(dataset.splits["train"]), len(dataset.splits["test"])) == (1020, 464)
    assert np.bincount(dataset.labels).tolist() == [150, 152, 141, 173, 148, 149, 142, 142, 145, 142]
    assert np.bincount(dataset.labels[list(dataset.copies_of_training_clips())]).tolist() == [0, 50, 45]
    assert dataset.anomalies == {"missing_joints": 12}


def test_nw_ucla_can_validate_on_a_training_view(real_data):
    dataset = data.load(real_data / "nw-ucla", split="xview-validation")
    views = {side: {dataset.names[clip][-3:] for clip in clips} for side, clips in dataset.splits.items()}
    assert views == {"train": {"v01"}, "val": {"v02"}, "test": {"v03"}}


def test_a_folder_of_several_datasets_is_refused(real_data):
    with pytest.raises(InputError, match="several datasets"):
        data.load(real_data)
