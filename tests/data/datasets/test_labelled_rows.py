import numpy as np
import pandas as pd
import pytest

from fastfusion import data, layouts
from fastfusion.errors import InputError
from tests.data.files import column_names, csv_text, person, write

AXES = ["acc_x", "acc_y", "acc_z"]


def session(labels, seed=0, rows=20, **columns):
    values = np.random.default_rng(seed).normal(size=(rows * len(labels), 3)).round(3)
    frame = pd.DataFrame(values, columns=AXES)
    return frame.assign(time=np.arange(len(frame)) / 50, activity=np.repeat(labels, rows), **columns)


def load(path, content=None, **options):
    if content is not None:
        write(path, content if isinstance(content, str) else content.to_csv(index=False))
    return data.load(path, cache=False, **options)


def labels_of(dataset):
    return [dataset.classes[label] for label in dataset.labels]


def test_each_run_of_a_label_is_a_clip(tmp_path):
    frame = session(["walk", "", "001", "walk"])
    dataset = load(tmp_path / "a.csv", frame)
    assert labels_of(dataset) == ["walk", "001", "walk"]
    np.testing.assert_allclose(dataset.inertial[1][0, :, 0], frame[AXES][40:60], atol=1e-6)
    assert not len(dataset.splits["test"])  # all are of one recording


def test_a_pause_or_a_restart_ends_a_clip(tmp_path):
    frame = session(["walk"] * 3, rows=40).assign(time=np.r_[0:40, 1000:1040, 0:40] / 50)
    assert load(tmp_path / "a.csv", frame).inertial.frames.tolist() == [40, 40, 40]


@pytest.mark.parametrize("column", ["user_id", "person", "session"])
def test_a_person_or_a_recording_stays_on_one_side(tmp_path, column):
    frame = pd.concat([session(["sit", "walk", "sit"], number, **{column: number}) for number in range(5)])
    dataset = load(tmp_path / "a.csv", frame)
    assert len(dataset) == 15 and (dataset.subjects is None) == (column == "session")
    assert len(dataset.splits["test"]) == 3 and len(set(dataset.splits["test"] // 3)) == 1


def test_the_file_of_each_frame_is_no_recording(tmp_path):
    rows = [[f"{frame}.jpg", "ab"[frame // 10], *pose.ravel()] for frame, pose in enumerate(person(frames=20))]
    dataset = load(tmp_path / "a.csv", csv_text(rows, ["file", "label", *column_names()]))
    assert dataset.skeleton.frames.tolist() == [10, 10] and not len(dataset.splits["test"])


def test_a_folder_of_recordings(tmp_path):
    for number in range(5):
        write(tmp_path / f"{number}.csv", session(["sit", "walk"], number).to_csv(index=False))
    write(tmp_path / "README.txt", "Five recordings of\nsitting, and of walking.\n")
    dataset = load(tmp_path)
    assert len(dataset) == 10 and len(set(dataset.splits["test"] // 2)) == 1
    write(tmp_path / "5.csv", session(["sit"]).to_csv(index=False)[:-15])
    with pytest.raises(InputError, match=r"1 damaged file.*5\.csv: line 21"):
        load(tmp_path)
    assert len(load(tmp_path, skip_damaged=True)) == 10


def test_a_split_in_the_names_or_in_a_column_is_kept(tmp_path):
    sides = {side: session(["sit", "walk"], seed) for seed, side in enumerate(("train", "test"))}
    for side, frame in sides.items():
        write(tmp_path / "files" / f"{side}.csv", frame.to_csv(index=False))
    dataset = load(tmp_path / "files")
    assert [dataset.names[clip] for clip in dataset.splits["test"]] == ["test.csv[0:20]", "test.csv[20:40]"]
    joined = pd.concat([frame.assign(split=side) for side, frame in sides.items()])
    assert load(tmp_path / "a.csv", joined).splits["test"].tolist() == [2, 3]


def wisdm(user, offset):
    rows = [
        [
            user,
            "AB"[row // 11],
            9 * 10**13 + 5 * 10**7 * row,
            offset + 0.25 + row % 11 % 2,
            *np.round(np.sin([row, 2 * row]), 3),
        ]
        for row in range(22)
    ]
    return csv_text(rows).replace("\n", ";\n")


def test_wisdm(tmp_path):
    for user in (1600, 1601):
        write(tmp_path / "raw" / "accel" / f"data_{user}_accel_watch.txt", wisdm(user, user - 1600))
        write(tmp_path / "raw" / "gyro" / f"data_{user}_gyro_watch.txt", wisdm(user, 5).replace(";\n", ";", 1))
    dataset = load(tmp_path)
    assert labels_of(dataset) == [*"ABAB"] and dataset.subjects.tolist() == ["1600", "1600", "1601", "1601"]
    assert dataset.inertial[3].shape == (1, 26, 1, 6) and (dataset.inertial[3][:, 0, :, ::3] == [1.25, 5.25]).all()
    assert dataset.format.sensors[::3] == ("acc x", "gyro x")


def test_poses_with_a_class_column(tmp_path):
    clip = person(frames=8, layout=layouts.MEDIAPIPE33, channels="xyzc")
    rows = [["up" if frame < 4 else "down", *pose.ravel()] for frame, pose in enumerate(clip)]
    dataset = load(tmp_path / "a.csv", csv_text(rows, ["class", *column_names(33, "xyzv")]))
    assert labels_of(dataset) == ["up", "down"]
    assert np.array_equal(dataset.skeleton.values, data.read_clips([clip[:4], clip[4:]]).skeleton.values)


def test_a_class_number_before_a_hand(tmp_path):
    hand = np.random.default_rng(0).uniform(-1, 1, (4, 21, 2)).round(4) / 50 + np.random.default_rng(1).random((21, 2))
    hand[:, 0] = 0  # relative to the wrist
    path = tmp_path / "keypoint.csv"
    dataset = load(path, csv_text([[row // 2, *pose.ravel()] for row, pose in enumerate(hand)]))
    assert labels_of(dataset) == ["0", "1"] and dataset.format.layout.name == "hand21"
    np.testing.assert_allclose(data.read_skeleton(path), hand[None], atol=1e-6)


def test_bodies_with_labels_of_their_own(tmp_path):
    people = {"wave": person(0), "sit": person(1) + np.float32([400, 0])}
    rows = [[t, n, label, *people[label][t].ravel()] for t in range(6) for n, label in enumerate(people)]
    dataset = load(tmp_path / "a.csv", csv_text(rows, ["frame", "track_id", "action", *column_names()]))
    assert labels_of(dataset) == list(people) and dataset.skeleton.frames.tolist() == [6, 6]


def test_class_folders_stay_the_classes_and_their_label_column_no_channel(tmp_path):
    for number in range(4):
        frame = session([number % 2], number).rename(columns={"activity": "activity_label"})
        write(tmp_path / "ab"[number % 2] / f"{number}.csv", frame.to_csv(index=False))
    dataset = load(tmp_path)
    assert dataset.classes == ("a", "b") and dataset.format.sensors == ("acc x", "acc y", "acc z")


def test_folders_or_rows_is_asked(tmp_path):
    for number, day in enumerate(("monday", "tuesday")):
        write(tmp_path / day / f"{number}.csv", session(["sit", "walk"], number).to_csv(index=False))
    with pytest.raises(InputError, match=r"the folders, or the labels.*data\.label_column"):
        load(tmp_path)
    assert load(tmp_path, label_column="folder").classes == ("monday", "tuesday")
    assert load(tmp_path, label_column="activity").classes == ("sit", "walk")


def test_two_unnamed_columns_of_numbers_are_asked_about(tmp_path):
    frame = pd.concat([session([1, 2], user, user=user) for user in (7, 8)])[["user", "activity", "time", *AXES]]
    with pytest.raises(InputError, match=r"columns 1 and 2.*data\.label_column"):
        load(tmp_path / "a.csv", frame.to_csv(index=False, header=False))
    dataset = load(tmp_path / "a.csv", label_column=2, subject_column=1)
    assert labels_of(dataset) == [*"1212"] and dataset.subjects.tolist() == [*"7788"]


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (session([*"ab"] * 10, rows=1), {}, "are the rows shuffled"),
        (session([*"aab"], gesture=np.repeat([*"xyy"], 20)), {}, "which of the columns activity and gesture"),
        (session([*"ab"]), {"label_column": "actvity"}, "data.label_column names 'actvity'"),
        (session([*"ab"]), {"subject_column": "who"}, "data.subject_column names 'who'"),
        (session(["sit", "walk", "Sit"]), {}, "line 42, column activity: 'Sit' is also written 'sit'"),
        (session(["sit", "Total"])[:21], {}, "line 22, column activity: the last row sums up"),
    ],
    ids=range(6),
)
def test_anything_doubtful_is_refused_with_its_cause(tmp_path, frame, options, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path / "a.csv", frame, **options)


def test_an_unknown_label_column_is_asked_for(tmp_path):
    write(tmp_path / "a.csv", session(["sit", "walk"]).rename(columns={"activity": "gt"}).to_csv(index=False))
    with pytest.raises(InputError, match=r"name its column in data\.label_column"):
        load(tmp_path)
    assert labels_of(load(tmp_path, label_column="gt")) == ["sit", "walk"]


@pytest.mark.parametrize("column", ["pid", "id", "name"])
def test_a_column_that_may_name_people_is_asked_about(tmp_path, column):
    takes = [
        session([label], 2 * n + k, trial=2 * n + k, **{column: n}) for n in range(5) for k, label in enumerate("ab")
    ]
    with pytest.raises(InputError, match=rf"{column}=0 and {column}=1 may be people \(data\.subject_column"):
        load(tmp_path / "a.csv", pd.concat(takes))
    for options in ({"subject_column": column}, {"split_by": "subject"}):
        dataset = load(tmp_path / "a.csv", **options)
        assert len(set(dataset.subjects)) == 5 and len(set(dataset.subjects[dataset.splits["test"]])) == 1
    assert len(load(tmp_path / "a.csv", split_by="clip").splits["test"]) == 2


def test_tables_in_class_folders_give_their_subjects(tmp_path):
    for number in range(10):
        label = "ab"[number % 2]
        frame = session([label], number, user="uvwxy"[number // 2], rig="test")
        write(tmp_path / label / f"{number}.csv", frame.to_csv(index=False))
    dataset = load(tmp_path)
    assert dataset.subjects.tolist() == [*"uvwxy"] * 2 and len(set(dataset.subjects[dataset.splits["test"]])) == 1
    assert load(tmp_path, subject_column="rig").subjects is None
