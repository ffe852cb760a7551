"""One recording and one person stay on one side, or the user is asked."""

import itertools
import uuid

import numpy as np
import pytest

from fastfusion import data
from fastfusion.errors import InputError
from tests.data.files import csv_text, person, write

CLASSES, PEOPLE = ("kick", "wave"), ("anna", "ben", "carl", "dora", "emil")


def folder_of(root, *patterns):
    """Two trials {t} of each class {c} by five people, with the numbers {s} and the names {name}."""
    for seed, (label, subject, trial, pattern) in enumerate(itertools.product(CLASSES, range(5), (1, 2), patterns)):
        name = pattern.format(c=label, s=subject + 1, name=PEOPLE[subject], letter="ABCDE"[subject], t=trial)
        write(root / label / f"{name}.npy", person(seed))
    return root


def on_both_sides(dataset, key):
    train, test = ({key(dataset.names[clip]) for clip in dataset.splits[side]} for side in ("train", "test"))
    assert train and test
    return train & test


def sensor_files(root, accelerometer, gyroscope):
    for label, take in itertools.product(CLASSES, range(5)):
        for pattern, rate, value in ((accelerometer, 12.5, 0.5 + take), (gyroscope, 25, 25 + take)):
            rows = [[n / rate, value, len(label), ord(label[0])] for n in range(int(2 * rate) + 1)]
            write(root / label / pattern.format(n=take), csv_text(rows, ["time", "x", "y", "z"]))
    return root


@pytest.mark.parametrize(
    "names",
    [
        ("set{n}_Wear_10.0{n}_Accelerometer_12.500Hz_1.4.4.csv", "set{n}_Wear_10.0{n}_Gyroscope_25.000Hz_1.4.4.csv"),
        ("acc 12.5 Hz take{n}.csv", "gyro 25 Hz take{n}.csv"),
        ("take{n}_accel_8g.csv", "take{n}_gyro_2000dps.csv"),
        ("take{n}/acc_120001.csv", "take{n}/gyro_120002.csv"),
    ],
)
def test_the_sensor_files_of_a_recording_are_one_clip(tmp_path, names):
    dataset = data.load(sensor_files(tmp_path, *names))
    assert len(dataset) == 10
    for clip in range(10):
        assert dataset.inertial[clip].shape == (1, 101, 1, 6)
        assert np.allclose(dataset.inertial[clip][0, :, 0, ::3], [0.5 + clip % 5, 25 + clip % 5])


def test_sensor_files_without_a_partner_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"different sensors.*manifest"):
        data.load(sensor_files(tmp_path, "acc_12000{n}.csv", "gyro_13000{n}.csv"))


def test_a_manifest_that_lists_each_sensor_in_a_row_keeps_them_together(tmp_path):
    names = itertools.product(CLASSES, range(5), ("acc_12.5Hz", "gyro_25Hz"))
    files = [write(tmp_path / "{}/{}_{}.npy".format(*name), np.full((9, 3), n)) for n, name in enumerate(names)]
    write(tmp_path / "manifest.csv", csv_text([[file.parent.name, file] for file in files], ["label", "inertial"]))
    assert len(set(data.load(tmp_path).recordings)) == 10


@pytest.mark.parametrize(
    "patterns",
    [
        ("take{s}{t}_wrist", "take{s}{t}_ankle"),
        ("take{s}{t}", "take{s}{t}_flipped", "take{s}{t} (1)"),
        ("take{s}{t}_cam1", "take{s}{t}_cam2"),
        ("take{s}{t}_part1", "take{s}{t}_part2"),
        ("take{s}{t}.s1", "take{s}{t}.s2"),
    ],
)
def test_the_files_of_a_take_stay_together(tmp_path, patterns):
    dataset = data.load(folder_of(tmp_path, *patterns))
    assert len(set(dataset.recordings)) == 20 and not on_both_sides(dataset, lambda name: name[:11])


@pytest.mark.parametrize("pattern", ["clip{s}{t}", "window_{s}{t}", "{c} ({s}{t})", "s{s}{t}x{c}", "id_{s}{t}"])
def test_names_that_only_count_are_split_by_clip(tmp_path, pattern):
    for seed, (label, number) in enumerate(itertools.product(CLASSES, range(10))):
        write(tmp_path / label / f"{pattern.format(c=label, s=seed, t=number)}.npy", person(seed))
    dataset = data.load(tmp_path)
    assert dataset.subjects is None and np.bincount(dataset.labels[dataset.splits["test"]]).tolist() == [2, 2]


def test_windows_that_overlap_stay_together_whatever_their_names(tmp_path):
    random, takes = np.random.default_rng(0), {}
    numbers = iter(random.permutation(100))
    for label, take in itertools.product(CLASSES, range(5)):
        signal = random.normal(size=(220, 3))
        for start in range(0, 200, 20):
            takes[name := f"{label}/{next(numbers)}"] = label, take
            write(tmp_path / f"{name}.npy", signal[start : start + 40])
    assert not on_both_sides(data.load(tmp_path), takes.get)


@pytest.mark.parametrize(
    "pattern", ["P0{s}_trial{t}", "P_0{s}_{t}", "a01s0{s}e0{t}", "{c}_User{s}_{t}", "sub-0{s}_run-{t}", "sub{s}_s{t}"]
)
def test_numbered_people_are_subjects(tmp_path, pattern):
    files = sorted(folder_of(tmp_path / "clips", pattern).glob("*/*"))
    manifest = write(tmp_path / "list.csv", csv_text([[file.parent.name, file] for file in files], ["label", "path"]))
    for path in (tmp_path / "clips", manifest):
        dataset = data.load(path)
        assert dataset.subjects.tolist() == list("1122334455" * 2) and "1 of 5 subjects" in dataset.split_rule


@pytest.mark.parametrize("pattern", ["{name} {t}", "{c}_{name}{t}", "trial{t}_{name}", "{letter}-{c}-heavy{t}"])
def test_words_that_may_be_people_are_asked_about(tmp_path, pattern):
    with pytest.raises(InputError, match=r'may be people.*data.split_by to "subject".*data.split_by to "clip"'):
        data.load(folder_of(tmp_path, pattern))
    by_subject, by_clip = (data.load(tmp_path, split_by=choice) for choice in ("subject", "clip"))
    assert np.unique(by_subject.subjects, return_counts=True)[1].tolist() == [4] * 5
    assert "1 of 5 subjects" in by_subject.split_rule and "stratified" in by_clip.split_rule


@pytest.mark.parametrize("pattern", ["subject{s}_{t}", "P{s}_{t}", "subject{s}/{t}"])
def test_a_stray_file_does_not_turn_subjects_off(tmp_path, pattern):
    write(folder_of(tmp_path, pattern) / "kick" / "extra.npy", person(99))
    for _ in ("parsed", "from the cache"):
        with pytest.raises(InputError, match=r"20 of 21 clips name a subject, but not kick/extra.*data.split_by"):
            data.load(tmp_path)
    for seed in range(6):
        dataset = data.load(tmp_path, split_by="subject", split_seed=seed)
        assert len(dataset.splits["test"]) == 4 and dataset.names.index("kick/extra") in dataset.splits["train"]


def test_a_given_split_needs_no_answer_until_it_is_divided_further(tmp_path):
    folder_of(tmp_path / "train", "{name} {t}")
    write(tmp_path / "test/kick/zoe 1.npy", person(99))
    dataset = data.load(tmp_path)
    with pytest.raises(InputError, match="may be people"):
        dataset.hold_out(dataset.splits["train"], 0.2)


def test_subjects_that_cannot_be_held_out_are_asked_about(tmp_path):
    for seed, (subject, trial) in enumerate(itertools.product((1, 2), range(5))):
        write(tmp_path / CLASSES[subject - 1] / f"subject{subject}_{trial}.npy", person(seed))
    with pytest.raises(InputError, match=r"without losing a class.*data.split_by"):
        data.load(tmp_path)
    assert len(data.load(tmp_path, split_by="clip").splits["test"]) == 2


def test_a_split_by_subject_needs_subjects(tmp_path):
    with pytest.raises(InputError, match="none are named"):
        data.load(folder_of(tmp_path, "{s}{t}"), split_by="subject")


def test_numbers_in_a_manifest_stay_as_they_are_written(tmp_path):
    files = sorted(folder_of(tmp_path, "{s}{t}").glob("*/*"))
    rows = [[f"00{n // 10 + 1}", file, f"0{file.name[0]}"] for n, file in enumerate(files)]
    dataset = data.load(write(tmp_path / "list.csv", csv_text(rows, ["label", "skeleton", "volunteer"])))
    assert dataset.classes == ("001", "002") and dataset.subjects[0] == "01"
    rows[0][0] = "1"
    with pytest.raises(InputError, match="'001' is also written '1'"):
        data.load(write(tmp_path / "list.csv", csv_text(rows, ["label", "skeleton", "volunteer"])))


def test_numbers_in_labelled_rows_stay_as_they_are_written(tmp_path):
    values = iter(np.random.default_rng(0).normal(size=(120, 3)).tolist())
    rows = [[subject, label, *next(values)] for subject in ("01", "02") for label in ("001", "002") for _ in range(30)]
    dataset = data.load(write(tmp_path / "all.csv", csv_text(rows, ["user", "activity", "acc_x", "acc_y", "acc_z"])))
    assert dataset.classes == ("001", "002") and dataset.subjects.tolist() == ["01", "01", "02", "02"]


@pytest.mark.parametrize(
    "pattern", ["0{s}_trial{t}", "dancer{s}_take{t}", "{c}_{s}_{t}", "a1_{s}_e{t}", "S0{s}_P{t}", "S{t}_P0{s}"]
)
def test_numbers_that_may_be_people_are_asked_about(tmp_path, pattern):
    with pytest.raises(InputError, match=r"may be (people|a person).*data.split_by"):
        data.load(folder_of(tmp_path, pattern))
    assert sorted(data.load(tmp_path, split_by="subject").subjects) == sorted("12345" * 4)
    assert "stratified" in data.load(tmp_path, split_by="clip").split_rule


@pytest.mark.parametrize(
    "name",
    [
        lambda n: uuid.uuid5(uuid.NAMESPACE_OID, str(n)),
        lambda n: uuid.uuid5(uuid.NAMESPACE_OID, str(n)).hex,
        lambda n: f"0{n % 3 + 1}-05-2024 10.{n // 3}",
    ],
    ids=["uuid", "hash", "date"],
)
def test_hashes_and_dates_are_not_people(tmp_path, name):
    for number in range(160):
        write(tmp_path / CLASSES[number % 2] / f"{name(number)}.npy", person(number))
    assert "stratified 20%" in data.load(tmp_path).split_rule
