import functools
import itertools
import shutil

import numpy as np
import pytest

from fastfusion import data
from fastfusion.errors import InputError
from tests.data.estimators import arrays, openpose, ultralytics, walker
from tests.data.files import csv_text, write

CLIPS = list(itertools.product(("sit", "wave"), ("a", "b")))
NAMES = [f"{label}/{name}" for label, name in CLIPS]
OPTIONS = {"channels": "xyc", "layout": "coco17"}
WRITERS = [openpose, ultralytics, arrays, functools.partial(arrays, shape=(17, 3))]
STILLS = np.stack([walker(seed, 1, shift=70 * seed) for seed in range(6)])


def assert_four_clips(dataset, names=NAMES):
    assert dataset.names == names and dataset.skeleton.frames.tolist() == [6] * 4 and dataset.classes == ("sit", "wave")


@pytest.mark.parametrize("save", WRITERS)
def test_a_folder_of_frames_is_a_clip_in_class_folders_manifests_and_archives(tmp_path, save):
    for seed, name in enumerate(NAMES):
        save(tmp_path / "clips" / name, walker(seed)[:, None])
    for manifest in (False, True):
        if manifest:
            write(
                tmp_path / "clips/manifest.csv",
                csv_text([[n.split("/")[0], n + "/"] for n in NAMES], ["label", "path"]),
            )
        for path in (tmp_path / "clips", shutil.make_archive(tmp_path / str(manifest), "zip", tmp_path, "clips")):
            dataset = data.load(path, **OPTIONS)
            assert_four_clips(dataset)
            said = " ".join(dataset.notes)
            assert "does not list" not in said and manifest != ("24 files are read as the frames of 4 clips" in said)
    alone = shutil.make_archive(tmp_path / "one", "gztar", tmp_path / "clips/sit", "a")
    for path in (alone, tmp_path / "clips/sit/a"):
        np.testing.assert_array_equal(data.read_clips([path], dataset.format).skeleton[0], dataset.skeleton[0])
        assert data.load(path, **OPTIONS).skeleton.frames.tolist() == [6]


@pytest.mark.parametrize("save", WRITERS[:3])
def test_the_frames_of_several_videos_in_a_class_folder(tmp_path, save):
    for seed, (label, name) in enumerate(CLIPS):
        save(tmp_path / label, walker(seed)[:, None], name)
    assert_four_clips(data.load(tmp_path, **OPTIONS))


def test_frames_pair_with_other_modalities_under_sides_and_subjects(tmp_path):
    for seed, (label, side) in enumerate(itertools.product(("sit", "wave"), ("train", "test"))):
        folder = tmp_path / side / label / f"subject{1 + seed % 2}"
        openpose(folder / "pose", walker(seed)[:, None])
        write(folder / "imu.npy", np.random.default_rng(seed).normal(size=(17, 3)))
    dataset = data.load(tmp_path)
    assert len(dataset) == dataset.has("skeleton").sum() == dataset.has("inertial").sum() == 4
    assert dataset.subjects[dataset.splits["test"]].tolist() == ["2", "2"]


def test_a_changed_frame_is_not_answered_from_the_cache(tmp_path):
    manifest = write(tmp_path / "list.csv", "label,skeleton\nsit,a.mp4\n")
    openpose(tmp_path / "a.mp4", walker()[:, None])
    before = data.load(manifest).skeleton[0].copy()
    openpose(tmp_path / "a.mp4", walker(1)[:, None])
    assert not np.array_equal(data.load(manifest).skeleton[0], before)


@pytest.mark.parametrize("within", ["", "train", "wrapper"])
@pytest.mark.parametrize("save", [openpose, functools.partial(arrays, shape=(1, 17, 3))])
def test_frames_directly_in_a_class_folder_could_be_stills(tmp_path, save, within):
    for seed, label in enumerate(("sit", "wave")):
        save(tmp_path / within / label, walker(seed)[:, None])
    with pytest.raises(InputError, match=r"frames of one clip, or a clip each.*data\.frame_files"):
        data.load(tmp_path, **OPTIONS)
    assert data.load(tmp_path, frame_files=False, **OPTIONS).skeleton.frames.tolist() == [1] * 12
    assert data.load(tmp_path, frame_files=True, **OPTIONS).skeleton.frames.tolist() == [6] * 2


@pytest.mark.parametrize("save", [ultralytics, lambda folder, poses, name: arrays(folder / name, poses, "", (17, 3))])
def test_unrelated_poses_are_not_joined_unasked(tmp_path, save):
    for label, name in CLIPS:
        save(tmp_path / label, STILLS, name)
    with pytest.raises(InputError, match=r"data\.frame_files"):
        data.load(tmp_path)


def test_stills_and_short_sensor_recordings_stay_clips(tmp_path):
    for label in ("sit", "wave"):
        arrays(tmp_path / "stills" / label, STILLS, shape=(1, 17, 3))
        arrays(tmp_path / "sensors" / label, np.random.default_rng(0).normal(size=(6, 25, 3)), shape=(25, 3))
    assert data.load(tmp_path / "stills", **OPTIONS).skeleton.frames.tolist() == [1] * 12
    assert data.load(tmp_path / "sensors").inertial.frames.tolist() == [25] * 12


def test_videos_without_classes_are_refused(tmp_path):
    for video in ("a", "b"):
        ultralytics(tmp_path, walker()[:, None], video)
    with pytest.raises(InputError, match="frames of 2 clips, but in no class folders"):
        data.load(tmp_path)
