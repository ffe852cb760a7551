import io
import itertools
import shutil
import tarfile
import unicodedata

import numpy as np
import pytest

from fastfusion import data, layouts
from fastfusion.errors import InputError
from tests.data.files import class_folders, column_names, csv_text, person, same_clips, write

SENSOR = np.random.default_rng(0).normal(size=(12, 3)).round(2)


@pytest.mark.parametrize("layout", layouts.BY_JOINT_COUNT.values(), ids=layouts.BY_JOINT_COUNT)
def test_classes_layout_and_channels_come_from_the_data(tmp_path, layout):
    class_folders(tmp_path, classes=("10", "2"), layout=layout, channels="xyz")
    write(tmp_path / "2" / "pair.npy", np.stack([person(seed, 1, layout, "xyz") for seed in (1, 2)]))
    dataset = data.load(tmp_path)
    assert (dataset.classes, dataset.format.layout, dataset.format.channels) == (("2", "10"), layout, "xyz")
    assert dataset.format.persons == 2 and data.SkeletonSampler(dataset)(range(11), (0, 0, 0)).isfinite().all()
    assert np.bincount(dataset.labels[dataset.splits["test"]]).tolist() == [1, 1] and "stratified" in dataset.split_rule


def test_a_class_called_train_needs_a_manifest(tmp_path):
    class_folders(tmp_path, clips=1, classes=("bus", "train", "walk"))
    with pytest.raises(InputError, match=r"If train is a class, list the clips in a manifest\.csv"):
        data.load(tmp_path)
    write(tmp_path / "manifest.csv", "label,skeleton\nbus,bus/clip0.npy\ntrain,train/clip0.npy\n")
    assert data.load(tmp_path).classes == ("bus", "train")


def test_clutter_and_spelling_change_nothing(tmp_path):
    clean = data.load(class_folders(tmp_path / "clean", classes=("café au lait", "wave")))
    messy = class_folders(
        tmp_path / "messy" / "wrapper", classes=(unicodedata.normalize("NFD", "café au lait"), "wave")
    )
    for name in (".DS_Store", "wave/._clip0.npy", "__MACOSX/wave/clip0.npy", "wave/Thumbs.db", "wave/README.txt"):
        write(messy / name, b"\0")
    for name in ("recipe.toml", "metrics.json"):
        write(messy / "run" / name, "")
    (messy / "wave/clip1.npy").rename(messy / "wave/clip1.NPY")
    write(messy / "wave/clip2.CSV", csv_text(np.load(messy / "wave/clip2.npy")))
    (messy / "wave/clip2.npy").unlink()
    (messy / "wave/loop").symlink_to(messy)
    for path in (messy, messy.parent):
        dataset = data.load(path)
        assert same_clips(dataset, clean) and (dataset.classes, dataset.names) == (clean.classes, clean.names)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_reads_as_its_folder_and_a_backup_is_ignored(tmp_path, kind):
    clean = data.load(class_folders(tmp_path / "clips"))
    archive = shutil.make_archive(tmp_path / "backup", kind, tmp_path, "clips")
    assert same_clips(data.load(archive), clean)
    shutil.move(archive, tmp_path / "clips")
    assert same_clips(data.load(tmp_path / "clips"), clean)


@pytest.mark.parametrize(
    "names",
    [
        ("{c}/{n}_skeleton.npy", "{c}/{n}_acc.csv", "{c}/{n}_gyro.csv", "{c}/{n}.mp4"),
        ("{c}/{n}/pose.npy", "{c}/{n}/Accelerometer.csv", "{c}/{n}/Gyroscope.csv", "{c}/{n}/video.MOV"),
        ("{c}/{n}.npy", "{c}/{n}Acc.csv", "{c}/{n}Gyro.csv", "{c}/{n}.mp4"),
        ("skeleton/{c}/{n}.npy", "imu/{c}/acc-{n}.csv", "imu/{c}/gyro-{n}.csv", "rgb/{c}/{n}.avi"),
    ],
)
def test_the_files_of_one_clip_are_paired_by_name(tmp_path, names):
    for label in ("a", "b"):
        for name, content in zip(names, (person(), csv_text(SENSOR), csv_text(-SENSOR), b"video"), strict=True):
            write(tmp_path / name.format(c=label, n="take a"), content)
    write(tmp_path / names[0].format(c="b", n="take b"), person(1))
    dataset = data.load(tmp_path)
    assert dataset.names == ["a/take a", "b/take a", "b/take b"]
    assert [dataset.has(modality).sum() for modality in data.MODALITIES] == [3, 2, 2]
    np.testing.assert_allclose(dataset.inertial[0][0, :, 0], np.c_[SENSOR, -SENSOR], rtol=1e-6)


def test_a_phones_other_sensors_are_not_clips(tmp_path):
    for label in ("run", "walk"):
        for sensor in ("Accelerometer", "AccelerometerUncalibrated", "Gravity", "Metadata"):
            write(tmp_path / label / "monday" / f"{sensor}.csv", csv_text(SENSOR, ["x", "y", "z"]))
        write(tmp_path / label / "monday" / "meta" / "device.csv", "property,value\nversion,1\n")
    dataset = data.load(tmp_path)
    assert dataset.names == ["run/monday", "walk/monday"] and any("4 files" in note for note in dataset.notes)


def test_unnamed_files_are_told_apart_by_their_contents(tmp_path):
    class_folders(tmp_path, clips=1)
    for label in ("sit", "wave"):
        write(tmp_path / label / "clip0.csv", csv_text(SENSOR))
    dataset = data.load(tmp_path)
    assert len(dataset) == 2 and dataset.modalities == ("skeleton", "inertial")
    assert [data.modality_of(tmp_path / "sit" / name) for name in ("clip0.npy", "clip0.csv", "a.mp4")] == list(
        data.MODALITIES
    )


@pytest.mark.parametrize("held_out", ["Test", "val", "test_data"])
def test_split_folders(tmp_path, held_out):
    class_folders(tmp_path / "train", clips=2)
    class_folders(tmp_path / held_out, clips=1)
    dataset = data.load(tmp_path)
    assert dataset.split_given and dataset.classes == ("sit", "wave")
    assert len(dataset.splits["test"]) == len(dataset.copies_of_training_clips()) == 2


def npy_header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


def test_every_damaged_file_is_listed_and_skipping_is_a_choice(tmp_path):
    clean = data.load(class_folders(tmp_path, clips=10))
    damaged = {
        "0 joints.npy": (person(layout=layouts.NTU25), "has 25 joints, but the layout coco17 has 17"),
        "empty.npy": (b"", "not a readable .npy"),
        "cut.npy": (npy_header((9, 17, 2)) + b"1234", "the file is cut short"),
        "huge.npy": (npy_header((10**10, 17, 2)), "1,296,997 MiB is over the limit"),
        "crowd.npy": (np.ones((65, 9, 17, 2)), "65 bodies are over the limit"),
        "objects.npy": (np.array([print]), "holds object"),
        "nobody.npy": (np.full((3, 17, 2), np.nan), "no body"),
        "no frames.npy": (np.ones((0, 17, 2)), "no body"),
        "axes.npy": (person().transpose(2, 0, 1), "a skeleton is [frames, joints"),
        "narrow.npy": (np.ones((9, 6)), "6 columns"),
    }
    for name, (content, _) in damaged.items():
        write(tmp_path / "sit" / name, content)
    with pytest.raises(InputError, match=r"^10 damaged files") as refusal:
        data.load(tmp_path, modalities=["skeleton"])
    listed = [part.partition(".npy: ") for part in str(refusal.value).split(" | ")]
    for name, (_, cause) in damaged.items():
        assert any(name in files + suffix and stated.startswith(cause) for files, suffix, stated in listed), name
    skipped = data.load(tmp_path, skip_damaged=True)
    assert same_clips(skipped, clean) and skipped.anomalies == {"damaged_files": 10}


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (class_folders(tmp_path) / "sit" / "big.csv").open("wb") as file:
        file.truncate(2**36)
    with pytest.raises(InputError, match=r"big\.csv: 65,536 MiB is over the limit"):
        data.load(tmp_path)


def test_paths_that_hold_no_dataset(tmp_path):
    write(tmp_path / "flat" / "a.npy", person())
    write(tmp_path / "broken.zip", b"PK")
    write(tmp_path / "a.docx", b"PK")
    for name, message in [
        ("absent", "No such file"),
        ("flat", "no dataset"),
        ("broken.zip", "archive"),
        ("a.docx", "expected"),
    ]:
        with pytest.raises(InputError, match=f"{name}: .*{message}"):
            data.load(tmp_path / name)


UI_PRMD = """
joints = ["waist", "spine", "chest", "neck", "head", "head_tip", "l_collar", "l_arm", "l_forearm", "l_hand",
          "r_collar", "r_arm", "r_forearm", "r_hand", "l_thigh", "l_shin", "l_foot", "l_toes",
          "r_thigh", "r_shin", "r_foot", "r_toes"]
parents = [0, 0, 1, 2, 3, 4, 2, 6, 7, 8, 2, 10, 11, 12, 0, 14, 15, 16, 0, 18, 19, 20]
centre = "waist"
[parts]
trunk = [0, 1, 2, 3, 4, 5]
left_arm = [6, 7, 8, 9]
right_arm = [10, 11, 12, 13]
left_leg = [14, 15, 16, 17]
right_leg = [18, 19, 20, 21]
"""


def test_a_custom_layout_reads_real_ui_prmd(tmp_path, real_data):
    with tarfile.open(real_data / "ui-prmd" / "kinect_e01.tar.xz") as archive:
        for member in archive:
            if member.name.endswith("positions.txt"):
                name = member.name.rpartition("/")[2]
                write(
                    tmp_path / "clips" / name[:3] / name.replace("_s", "_subject"), archive.extractfile(member).read()
                )
    dataset = data.load(tmp_path / "clips", layout=str(write(tmp_path / "prmd.toml", UI_PRMD)))
    assert (len(dataset), len(dataset.classes), dataset.format.layout.name) == (100, 10, "prmd")
    assert np.percentile(dataset.skeleton.frames, [0, 50, 100]).tolist() == [39, 69.5, 160]
    assert len(set(dataset.subjects[dataset.splits["test"]])) == 2
    assert data.SkeletonSampler(dataset, data.Sampling(stream="bone"))([0]).shape == (1, 3, 48, 22, 1)


@pytest.mark.parametrize(
    "pattern", ["subject{s}/{c}/1.npy", "P0{s}/{c}/1.npy", "{c}/user_{s}/1.npy", "{c}/subject{s} a.npy"]
)
def test_subjects_in_paths(tmp_path, pattern):
    for subject, label in itertools.product(range(1, 6), ("kick", "wave")):
        write(tmp_path / pattern.format(s=subject, c=label), person(subject * len(pattern) + ord(label[0])))
    dataset = data.load(tmp_path)
    assert dataset.classes == ("kick", "wave") and sorted(set(dataset.subjects)) == list("12345")


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["anna/kick/1", "anna/wave/1", "ben/wave/1"], "either level could be the classes"),
        (["train/wave/1", "test/Wave/1"], "also written"),
        (["subject1/kick", "subject2/kick"], "in no class folder"),
    ],
)
def test_doubtful_folders_are_refused(tmp_path, paths, message):
    for path in paths:
        write(tmp_path / f"{path}.npy", person())
    with pytest.raises(InputError, match=message):
        data.load(tmp_path)


def test_odd_names_lose_no_clip(tmp_path):
    write(tmp_path / "wave" / "note.npy", person())
    write(tmp_path / "kick " / "kinect_sensor_1.csv", csv_text(person(1), column_names()))
    (tmp_path / "jump").mkdir()
    dataset = data.load(tmp_path)
    assert (dataset.classes, dataset.modalities) == (("kick", "wave"), ("skeleton",)) and "jump" in dataset.notes[-1]


def test_a_table_of_predictions_is_not_taken_for_the_manifest(tmp_path):
    write(class_folders(tmp_path) / "predictions.csv", "file,label\nsit/clip0.npy,wave\n")
    with pytest.raises(InputError, match=r"predictions\.csv, which disagrees"):
        data.load(tmp_path)
    (tmp_path / "predictions.csv").rename(tmp_path / "manifest.csv")
    assert "The clips are those in manifest.csv; it does not list 9 other files." in data.load(tmp_path).notes


def test_a_padded_copy_is_a_copy(tmp_path):
    write(tmp_path / "train/a/1.npy", person())
    write(tmp_path / "test/a/1.npy", np.pad(person()[None], [(0, 1), (0, 4), (0, 0), (0, 0)]))
    assert len(data.load(tmp_path).copies_of_training_clips()) == 1


def test_a_cause_that_all_files_share_is_stated_once(tmp_path):
    with pytest.raises(InputError, match="none of the 22 files") as refusal:
        data.load(class_folders(tmp_path, clips=11), layout="ntu25")
    assert str(refusal.value).count(".npy") == 1
