import itertools
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfusion import data
from fastfusion.data import _native
from fastfusion.errors import InputError
from tests.data.files import ntu_pose, ntu_text, same_clips, write


def parse(text):
    return _native.parse_ntu(text.encode(), 1000)


def film(*tracks):
    """Frames from tracks of (first frame, length, size, wide share). Bodies change order between frames."""
    random = np.random.default_rng(0)
    frames = [{} for _ in range(max(start + length for start, length, *_ in tracks))]
    for body, (start, length, size, wide_share) in enumerate(tracks):
        for step in range(length):
            frames[start + step][body] = ntu_pose(random, size, wide=step < wide_share * length)
    return [dict(reversed(bodies.items())) if n % 2 else bodies for n, bodies in enumerate(frames)]


def cast(frames):
    """For each person, which body is shown in each frame of the result."""
    owners = {pose.tobytes(): str(body) for bodies in frames for body, pose in bodies.items()}
    return [
        "".join(owners[pose.tobytes()] if pose.any() else "." for pose in person) for person in parse(ntu_text(frames))
    ]


@pytest.mark.parametrize(
    ("tracks", "expected"),
    [
        pytest.param([(2, 3, 1, 1)], ["000"], id="a lone body stays, however short and wide; empty frames go"),
        pytest.param([(0, 12, 1, 0), (0, 12, 2, 0)], ["1" * 12, "0" * 12], id="the higher score is person 1"),
        pytest.param([(0, 12, 1, 0), (5, 11, 2, 0)], ["0" * 12], id="11 frames are too few"),
        pytest.param([(0, 20, 1, 0), (0, 20, 2, 0.7)], ["0" * 20], id="furniture"),
        pytest.param([(0, 20, 1, 0), (0, 20, 2, 0.65)], ["1" * 20, "0" * 20], id="a body that is sometimes wide"),
        pytest.param([(0, 5, 1, 0), (0, 4, 2, 0)], ["1111"], id="one is always kept"),
        pytest.param([(0, 12, 1, 1), (0, 4, 2, 0)], ["0" * 12], id="length is judged before shape"),
        pytest.param([(0, 12, 2, 0), (11, 12, 1, 0)], ["0" * 11 + "1" * 12], id="a new ID that shares one frame"),
        pytest.param([(0, 12, 2, 0), (10, 12, 1, 0)], ["0" * 12 + "." * 10, "." * 10 + "1" * 12], id="or shares two"),
        pytest.param([(0, 12, 1, 0), (0, 12, 3, 0), (0, 12, 2, 0)], ["1" * 12, "2" * 12], id="a third body"),
        pytest.param(
            [(0, 24, 3, 0), (0, 12, 2, 0), (12, 12, 1, 0)], ["0" * 24, "1" * 12 + "2" * 12], id="person 2's ID"
        ),
    ],
)
def test_actors_are_chosen_by_the_fields_rules(tracks, expected):
    assert cast(film(*tracks)) == expected


def plain_actors(frames):
    tracks = {}
    for frame, bodies in enumerate(filter(None, frames)):
        for body, pose in bodies.items():
            tracks.setdefault(body, {})[frame] = pose

    def upright(track):
        return [pose for pose in track.values() if np.ptp(pose[:, 0]) <= 0.8 * np.ptp(pose[:, 1])]

    def score(track):
        return min(
            np.concatenate(poses).var(0, dtype=float).sum() for poses in ([*track.values()], upright(track)) if poses
        )

    kept = sorted(tracks.values(), key=score, reverse=True)
    kept = [track for track in kept if len(track) > 11] or kept[:1]
    kept = [track for track in kept if 1 - len(upright(track)) / len(track) < 0.69754] or kept[:1]
    persons = [{}, {}]
    for track in kept:
        for person in persons:
            if not person or min(max(person), max(track)) - max(min(person), min(track)) < 1:
                person.update(track)
                break
    seen = sorted({*persons[0], *persons[1]})
    return np.array([[person.get(frame, np.zeros((25, 3))) for frame in seen] for person in persons if person])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 30), st.integers(8, 20), st.floats(0.5, 2), st.sampled_from([0, 0, 0.5, 0.7, 1])),
        min_size=1,
        max_size=5,
    )
)
def test_any_cast_matches_the_plain_rules(tracks):
    frames = film(*tracks)
    np.testing.assert_array_equal(parse(ntu_text(frames)), plain_actors(frames))


def test_numbers_are_read_as_python_reads_them():
    random = np.random.default_rng(0)
    texts = ["0", "-0", "5", "-7.1E-05", "1e+3", ".5", "3.", "NaN", "0.1234567890123456789012345", "1" * 25, "1E-60"]
    texts += [f"{value:.7G}" for value in random.normal(size=739) * 10.0 ** random.integers(-12, 5, 739)]
    frames = [{0: pose} for pose in np.reshape(texts, (10, 25, 3))]
    np.testing.assert_array_equal(
        parse(ntu_text(frames)).ravel(), np.array([float(text) for text in texts], np.float32)
    )


@pytest.mark.parametrize(
    "change",
    [lambda t: t.replace("\n", "\r\n"), lambda t: "\ufeff" + t, lambda t: t.replace("\n", " \n\n"), str.rstrip],
    ids=["CRLF", "BOM", "blank lines", "no last newline"],
)
def test_saved_forms_give_the_same_clip(change):
    text = ntu_text(film((0, 2, 1, 0)))
    assert np.array_equal(parse(change(text)), parse(text))


def test_every_truncation_is_refused():
    text = ntu_text(film((0, 2, 1, 0))).rstrip()
    for length in range(len(text)):
        with pytest.raises(ValueError, match=r"line \d+|empty"):
            parse(text[:length])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2\n1\n", "2000000000\n1\n", "line 1: the frame count is 2000000000, over the limit"),
        ("2\n1\n", "2\n99\n", "line 2: the body count is 99, over the limit"),
        ("2\n1\n", "1\n1\n", "line 30: text follows the last frame"),
        ("\n25\n", "\n24\n", "line 4: expected 25 joints"),
        ("\n25\n", "\n25\nx", "line 5: expected a joint's x, y and z"),
        ("\n25\n0.", "\n25\n0,", "line 5: expected a joint's x, y and z"),
    ],
)
def test_damage_is_named_with_its_line(tmp_path, old, new, message):
    path = write(tmp_path / "bad.skeleton", ntu_text(film((0, 2, 1, 0))).replace(old, new, 1))
    with pytest.raises(InputError, match=f"bad.skeleton: {message}"):
        data.read_skeleton(path)


@pytest.fixture
def folder(tmp_path):
    random = np.random.default_rng(0)
    for (setup, action), camera, performer in itertools.product([(1, 1), (2, 60), (18, 61)], (1, 2), (1, 3)):
        name = f"S{setup:03}C{camera:03}P{performer:03}R001A{action:03}.skeleton"
        write(tmp_path / "nturgb+d_skeletons" / name, ntu_text([{0: ntu_pose(random)}]))
    return tmp_path / "nturgb+d_skeletons"


@pytest.mark.parametrize(
    ("split", "clips", "in_training"),
    [
        ("ntu60-xsub", 8, "P001"),
        ("ntu60-xview", 8, "C002"),
        ("ntu120-xsub", 12, "P001"),
        ("ntu120-xset", 12, ("S002", "S018")),
        (None, 12, "P001"),
    ],
)
def test_the_four_splits(folder, split, clips, in_training):
    dataset = data.load(folder, split=split)
    marks = [in_training] if isinstance(in_training, str) else in_training
    assert len(dataset) == clips and dataset.format.persons == 2
    assert dataset.splits["train"].tolist() == [
        n for n, name in enumerate(dataset.names) if any(m in name for m in marks)
    ]
    assert [dataset.classes[label] for label in dataset.labels] == [name[-4:] for name in dataset.names]


def test_training_performers_are_as_many_as_the_authors_say(tmp_path):
    text = ntu_text(film((0, 1, 1, 0)))
    for performer in range(1, 107):
        write(tmp_path / f"S{1 if performer <= 40 else 20:03}C001P{performer:03}R001A001.skeleton", text)
    assert [len(data.load(tmp_path, split=split).splits["train"]) for split in ("ntu60-xsub", "ntu120-xsub")] == [
        20,
        53,
    ]


def test_zip_files_equal_folders_and_videos_are_located(folder, tmp_path):
    files, downloads = sorted(folder.iterdir()), tmp_path / "downloads"
    downloads.mkdir()
    for name, part in (("s001_to_s017.zip", files[:8]), ("s018_to_s032.ZIP", files[8:])):
        with zipfile.ZipFile(downloads / name, "w", zipfile.ZIP_DEFLATED) as archive:
            for file in part:
                archive.write(file, f"{folder.name}/{file.name}")
                archive.writestr(f"__MACOSX/{folder.name}/._{file.name}", b"\0")
    video = write(downloads / "videos" / f"{files[3].stem}_rgb.avi", b"RIFF")
    dataset = data.load(downloads)
    assert same_clips(dataset, data.load(folder))
    assert dataset.videos[3] == data.Video(data.Source(video)) and dataset.has("rgb").sum() == 1


def test_listed_and_empty_clips_are_skipped_and_counted(folder):
    write(folder / "S001C001P001R001A001.skeleton", ntu_text([{}, {}]))
    dataset = data.load(folder)
    assert len(dataset) == 11 and dataset.anomalies == {"clips_without_a_body": 1}
    assert any("lists of missing skeletons are not beside" in note for note in dataset.notes)
    write(
        folder.parent / "NTU_RGBD_samples_with_missing_skeletons.txt", "Ignore these.\r\n\r\nS002C001P003R001A060\r\n"
    )
    dataset = data.load(folder)
    assert len(dataset) == 10 and "S002C001P003R001A060" not in dataset.names


def test_the_authors_own_lists_are_understood(folder, real_data):
    for file in (real_data / "ntu").iterdir():
        write(folder / file.name, file.read_bytes())
    write(folder / "S001C002P005R002A008.skeleton", "damaged")
    assert len(data.load(folder)) == 12


def test_a_users_own_classes_and_split_are_kept(folder, tmp_path_factory):
    by_class, by_side = tmp_path_factory.mktemp("classes"), tmp_path_factory.mktemp("sides")
    for file in folder.iterdir():
        write(by_class / ("fall" if "S001C001" in file.name else "no_fall") / file.name, file.read_bytes())
        write(by_side / ("test" if "S002" in file.name else "train") / file.name, file.read_bytes())
    write(by_side / "train" / "S001C001P001R001A009 (1).skeleton", "")
    classes, sides = data.load(by_class), data.load(by_side)
    assert (classes.classes, set(classes.subjects), len(set(classes.recordings))) == (
        ("fall", "no_fall"),
        {"1", "3"},
        6,
    )
    assert {sides.names[clip][:4] for clip in sides.splits["test"]} == {"S002"} and "irregular names" in sides.notes[-1]


def test_options_that_cannot_fit_are_refused_before_parsing(folder):
    with pytest.raises(InputError, match=r"check data\.layout and data\.channels"):
        data.load(folder, channels="xyc")
