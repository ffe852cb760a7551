import contextlib
import shutil
import unicodedata

import numpy as np
import pytest

from fastfusion import data
from fastfusion.data.formats.tables import table
from fastfusion.errors import InputError
from tests.data.files import column_names, csv_text, person, same_clips, write

ROWS = [[label, f"clips/{label} é{n}.npy", n + 1] for label in ("sit", "wave") for n in range(5)]
CLEAN = csv_text(ROWS, ["label", "skeleton", "subject"])
FORMS = {
    "Excel": "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n") + ";;\r\n",
    "Windows paths": CLEAN.replace("/", "\\"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "padding": CLEAN.replace(",", " , "),
    "other names": CLEAN.replace("label,skeleton,subject", "Class,File,Subject ID"),
    "index and notes": csv_text(
        [[n, *row, "a; b"] for n, row in enumerate(ROWS)], ["", "label", "skeleton", "subject", "notes"]
    ),
    "title": "My clips,,\n\n" + CLEAN,
    "subjects as floats": CLEAN.replace(",1\n", ",1.0\n", 1).replace(",2\n", ",02\n", 1),
}


@pytest.fixture
def folder(tmp_path):
    for seed, (_, path, _) in enumerate(ROWS):
        write(tmp_path / "data" / path, person(seed))
    return tmp_path / "data"


def load(folder, text, **options):
    return data.load(write(folder / "list.csv", text), **options)


def test_whole_subjects_are_held_out(folder):
    dataset = load(folder, CLEAN)
    train, test = (set(dataset.subjects[dataset.splits[side]]) for side in ("train", "test"))
    assert (len(train), len(test)) == (4, 1) and not train & test and "1 of 5 subjects" in dataset.split_rule
    assert same_clips(data.load(folder), dataset)
    assert same_clips(data.load(shutil.make_archive(folder, "zip", folder.parent, folder.name)), dataset)


@pytest.mark.parametrize("form", FORMS)
def test_every_saved_form_gives_the_same_dataset(folder, form):
    clean, dataset = load(folder, CLEAN), load(folder, FORMS[form])
    assert same_clips(dataset, clean) and (dataset.names, dataset.classes) == (clean.names, clean.classes)
    assert np.array_equal(dataset.subjects, clean.subjects)


def test_a_given_split_is_kept(folder):
    sides = ["Train", "train", "training", "val", "TEST"] * 2
    dataset = load(
        folder,
        csv_text(
            [[*row, side] for row, side in zip(ROWS, sides, strict=True)], ["label", "skeleton", "subject", "split"]
        ),
    )
    assert [dataset.splits[side].tolist() for side in ("val", "test")] == [[3, 8], [4, 9]] and dataset.split_given


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("label", "lable"), "must name the columns label"),
        (CLEAN.partition("\n")[2], "must name the columns label"),
        (CLEAN.replace("subject", "class"), "label and class both give the label"),
        (CLEAN.replace("sit,", ",", 1), "line 2, column label: the label is missing"),
        (CLEAN.replace("wave,", "Wave,", 1), "'wave' is also written 'Wave'"),
        (CLEAN.replace(",3\n", ",\n", 1), "line 4, column subject: the subject is missing"),
        (CLEAN.replace(",3\n", ",NaN\n", 1), "the subject is missing"),
        (CLEAN.replace("subject", "split"), "'1' is not train, val or test"),
        (CLEAN.replace("subject", "start"), "needs an end column"),
        (CLEAN.replace("clips/sit é0.npy", ""), "line 2 names no file"),
        (CLEAN.replace("é4", "é9"), r"2 damaged files.*sit é9\.npy, .*wave é9\.npy: No such file"),
        (CLEAN + CLEAN, "line 12, column label: the header is repeated"),
    ],
    ids=lambda value: "" if "\n" in value else None,
)
def test_mistakes_are_named(folder, text, message):
    with pytest.raises(InputError, match=message):
        load(folder, text)


@pytest.fixture
def sessions(tmp_path):
    """Recordings of 10 s: skeletons at 10 frames a second, and sensors at 50 Hz whose value is the time."""
    for n in range(5):
        rows = np.c_[np.arange(100) / 10, person(n, 100).reshape(100, -1)]
        write(tmp_path / f"{n}.csv", csv_text(rows, ["time", *column_names()]))
        write(tmp_path / f"{n}.npy", person(n, 100))
        write(tmp_path / f"{n}_acc.csv", csv_text(np.arange(500)[:, None] / [50, 50], ["time", "x"]))
        write(tmp_path / f"{n}_gyro.csv", csv_text(np.arange(500)[:, None] / [50, -50], ["time", "x"]))
        write(tmp_path / f"{n}.mp4", b"video")
    return tmp_path


@pytest.mark.parametrize(
    ("names", "start", "end", "suffix"),
    [
        ("start,end", 20, 45, "npy"),
        ("start,end", 20, 45, "csv"),
        ("start,end", 2, 4.5, "csv"),
        ("start_time,end_time", 2, 4.5, "csv"),
    ],
)
def test_a_span_cuts_every_modality(sessions, names, start, end, suffix):
    text = f"label,skeleton,inertial,rgb,{names}\na,0.{suffix},0_gyro.csv; 0_acc.csv,0.mp4,{start},{end}\n"
    dataset = load(sessions, text)
    assert np.array_equal(dataset.skeleton[0], data.read_clips([person(0, 100)[20:45]]).skeleton[0])
    np.testing.assert_allclose(dataset.inertial[0][0, :, 0], np.arange(100, 225)[:, None] / [50, -50], atol=1e-5)
    assert (dataset.videos[0].start, dataset.videos[0].end) == (0.2, 0.45)
    assert np.array_equal(load(sessions, text, modalities=["inertial"]).inertial[0], dataset.inertial[0])


def test_spans_of_sensor_files_in_their_own_columns(sessions):
    dataset = load(sessions, "label,gyroscope,accelerometer,start_frame,end_frame\na,0_gyro.csv,0_acc.csv,50,53\n")
    np.testing.assert_allclose(dataset.inertial[0][0, :, 0], [[1, -1], [1.02, -1.02], [1.04, -1.04]], atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_a_recording_stays_on_one_side(sessions, seed):
    rows = [["ab"[k % 2], f"{n}.npy", 10 * k, 10 * k + 20] for k in range(6) for n in range(5)]
    dataset = load(sessions, csv_text(rows, ["label", "skeleton", "start", "end"]), split_seed=seed)
    train, test = (set(dataset.recordings[dataset.splits[side]]) for side in ("train", "test"))
    assert (len(train), len(test)) == (4, 1) and not train & test


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,0.csv,2,5,train", "could be frames or seconds"),
        ("a,0.npy,2,4.5,train", "has no time column"),
        ("a,0.npy,90,120,train", "does not hold the span from 90 to 120"),
        ("a,0.npy,,20,train", "incomplete"),
        ("a,0.npy,20,20,train", "empty or negative"),
        ("a,0.npy,0,20,train\nb,./0.npy,20,40,test", "from one recording, which would leak"),
    ],
)
def test_doubtful_spans_are_refused(sessions, rows, message):
    with pytest.raises(InputError, match=message):
        load(sessions, f"label,skeleton,start,end,split\n{rows}\n")


@pytest.mark.parametrize(
    ("rows", "leaks"),
    [
        ("a,0.npy,,0,50,train,x\nb,0.npy,,10,60,test,y", True),
        ("a,0.npy,,0,50,train,\nb,link.npy,,50,60,test,", True),
        ("a,0.npy,0_acc.csv,,,train,\nb,1.npy,0_acc.csv,,,test,", True),
        ("a,0.npy,,,,train,x\nb,1.npy,,,,test,x", True),
        ("a,0.npy,,0,50,train,x\nb,0.npy,,50,60,test,y", False),
    ],
)
def test_rows_are_tied_by_every_file_and_by_overlap(sessions, rows, leaks):
    (sessions / "link.npy").symlink_to("0.npy")
    with pytest.raises(InputError, match="would leak") if leaks else contextlib.nullcontext():
        assert load(sessions, f"label,skeleton,inertial,start,end,split,recording\n{rows}\n").split_given


def test_copies_in_any_modality_and_shared_subjects_are_reported(sessions):
    rows = "a,0.npy,0_acc.csv,ann,train\na,1.npy,1_acc.csv,ann,test\na,2.npy,,bob,test\n"  # the sensor files are equal
    dataset = load(sessions, f"label,skeleton,inertial,subject,split\n{rows}")
    assert list(dataset.copies_of_training_clips()) == [1] and "1 subject has clips in both" in dataset.notes[-1]
    assert (dataset.hashes != 0).tolist() == [[1, 1, 0], [1, 1, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    ("pose_start", "sensor_start", "span", "first_frame", "first_sample", "video_start"),
    [
        pytest.param(3, 0, "time,5,6", 20, 250, 50 / 130, id="nobody is seen for three seconds"),
        pytest.param(1.7e9, 1.7e9 - 10, "time,5,6", 50, 750, 0.5, id="one wall clock"),
        pytest.param(1.7e9, 1.7e9 - 10, "frame,50,60", 50, 750, 0.5, id="one wall clock, in frames"),
        pytest.param(1.7e9, 1.7e9 - 10, "time,1700000005,1700000006", 50, 750, 0.5, id="spans by the wall clock"),
        pytest.param(0, 1.7e9, "time,5,6", 50, 250, 0.5, id="two clocks"),
    ],
)
def test_spans_follow_the_files_clocks(
    sessions, pose_start, sensor_start, span, first_frame, first_sample, video_start
):
    poses = person(0, 100)
    write(
        sessions / "p.csv",
        csv_text(np.c_[pose_start + np.arange(100) / 10, poses.reshape(100, -1)], ["time", *column_names()]),
    )
    write(sessions / "i.csv", csv_text(np.c_[sensor_start + np.arange(1000) / 50, np.arange(1000)], ["time", "x"]))
    unit, bounds = span.split(",", 1)
    dataset = load(sessions, f"label,skeleton,inertial,rgb,start_{unit},end_{unit}\na,p.csv,i.csv,0.mp4,{bounds}\n")
    assert np.array_equal(dataset.skeleton[0], data.read_clips([poses[first_frame : first_frame + 10]]).skeleton[0])
    np.testing.assert_allclose(dataset.inertial[0].ravel(), first_sample + np.arange(50), atol=1e-3)
    assert dataset.videos[0].start == pytest.approx(video_start)


def test_tables_are_recognised_by_their_first_rows(tmp_path, monkeypatch):
    write(tmp_path / "long.csv", "a,b,c\n" + "1,2,3\n" * 500)
    write(tmp_path / "list.csv", "label,path,start,end\n" + "".join(f"a,long.csv,{n},{n + 1}\n" for n in range(99)))
    lengths, make = [], table.Table
    monkeypatch.setattr(table, "Table", lambda *fields: lengths.append(len(fields[2])) or make(*fields))
    assert len(data.load(tmp_path)) == 99
    assert [length for length in lengths if length > 30] == [99, 500]
