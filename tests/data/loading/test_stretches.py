import numpy as np
import pytest

from fastfusion import data
from fastfusion.data.loading.stretches import read_stretches
from fastfusion.errors import InputError
from tests.timelines import RATE, as_poses, performance

SAMPLES, SPANS = performance(0)
BOUNDS = [[start, end] for _, start, end in SPANS]


def stretches(path, side="train", modality="inertial", **options):
    options = data.LoadOptions(test_share=0, inertial_rate=RATE, **options)
    dataset = data.load(path, options)
    return read_stretches(dataset, dataset.splits[side], options, [modality])


def manifest(folder, rows, more=""):
    np.save(folder / "a.npy", SAMPLES)
    lines = [f"inertial,label,start_frame,end_frame{more}", *(",".join(map(str, ["a.npy", *row])) for row in rows)]
    (folder / "manifest.csv").write_text("\n".join(lines))
    return folder


def labels(idle=""):
    names = np.full(len(SAMPLES), idle, object)
    for label, start, end in SPANS[:4]:
        names[start:end] = label
    return names


def table(path, columns):
    rows = (",".join(map(str, row)) for row in zip(*columns.values(), strict=True))
    path.write_text("\n".join([",".join(columns), *rows]))


def test_a_manifest_gives_the_whole_file_and_its_spans_in_the_order_of_time(tmp_path):
    (stretch,) = stretches(manifest(tmp_path, SPANS[::-1]))
    assert (stretch.first, stretch.last, stretch.bounds.tolist()) == (0, len(SAMPLES), BOUNDS)
    assert stretch.clips.tolist() == [5, 4, 3, 2, 1, 0]
    np.testing.assert_array_equal(stretch.tracks["inertial"].values[0, :, 0], SAMPLES)


def test_a_file_that_the_split_divides_is_cut_halfway_between_its_sides(tmp_path):
    rows = [("a", 10, 20, "train", 1), ("b", 40, 50, "test", 2), ("a", 70, 80, "train", 3), ("b", 90, 99, "train", 3)]
    folder = manifest(tmp_path, rows, ",split,recording")
    assert [(own.first, own.last) for own in stretches(folder)] == [(0, 30), (60, len(SAMPLES))]
    assert [(own.first, own.last) for own in stretches(folder, "test")] == [(30, 60)]


def test_spans_that_overlap_a_little_meet_halfway(tmp_path):
    (stretch,) = stretches(manifest(tmp_path, [("a", 10, 32), ("b", 28, 50)]))
    assert stretch.bounds.tolist() == [[10, 30], [30, 50]]


@pytest.mark.parametrize(("second", "cause"), [(("b", 15, 25), "overlap"), (("b", 10, 32), "two labels")])
def test_two_labels_at_once_are_refused(tmp_path, second, cause):
    with pytest.raises(InputError, match=cause):
        stretches(manifest(tmp_path, [("a", 10, 32), second]))


def test_rows_with_videos_of_their_own_are_still_one_recording(tmp_path):
    folder = manifest(tmp_path, [("a", 10, 20, ""), ("b", 40, 50, "b.mp4")], ",rgb")
    (folder / "b.mp4").touch()
    (stretch,) = stretches(folder, modalities=("inertial",))
    assert stretch.bounds.tolist() == [[10, 20], [40, 50]]


def test_a_file_whose_rows_differ_in_their_other_files_is_refused(tmp_path):
    np.save(tmp_path / "pose.npy", as_poses(SAMPLES))
    folder = manifest(tmp_path, [("a", 10, 20, ""), ("b", 40, 50, "pose.npy")], ",skeleton")
    with pytest.raises(InputError, match=r"rows that name .*a\.npy differ"):
        stretches(folder, modalities=("inertial",))


def test_clips_that_are_already_cut_are_refused(clips):
    with pytest.raises(InputError, match="needs whole recordings"):
        stretches(clips)


@pytest.mark.parametrize("clock", [{}, {"time": np.arange(len(SAMPLES)) / RATE + 1.7e9}], ids=["rows", "clock"])
def test_rows_without_a_label_stay_in_the_recording(tmp_path, clock):
    table(tmp_path / "a.csv", clock | dict(zip(("ax", "ay", "az"), SAMPLES.T, strict=True)) | {"label": labels()})
    (stretch,) = stretches(tmp_path / "a.csv")
    assert (stretch.last, stretch.bounds.tolist()) == (len(SAMPLES), BOUNDS[:4])


@pytest.mark.parametrize(("column", "between"), [("trial", "0"), ("trial", ""), ("subject", "")])
def test_idle_rows_need_no_trial_or_subject(tmp_path, column, between):
    cells = np.full(len(SAMPLES), between, object)
    for number, (_, start, end) in enumerate(SPANS[:2], 1):
        cells[start:end] = str(number) if column == "trial" else "7"
    names = np.where(cells == between, "", labels())
    table(tmp_path / "a.csv", dict(zip(("ax", "ay", "az"), SAMPLES.T, strict=True)) | {"label": names, column: cells})
    (stretch,) = stretches(tmp_path / "a.csv")
    assert (stretch.first, stretch.last, stretch.bounds.tolist()) == (0, len(SAMPLES), BOUNDS[:2])


def test_idle_rows_do_not_join_two_subjects(tmp_path):
    names, people = np.tile(labels(), 2), np.repeat(["7", "8"], len(SAMPLES))
    columns = dict(zip(("ax", "ay", "az"), np.concatenate([SAMPLES, -SAMPLES]).T, strict=True))
    table(tmp_path / "a.csv", columns | {"label": names, "subject": np.where(names == "", "", people)})
    assert [(own.subject, len(own.clips)) for own in stretches(tmp_path / "a.csv")] == [("7", 4), ("8", 4)]


def test_the_subjects_of_one_table_are_recordings_of_their_own(tmp_path):
    columns = dict(zip(("ax", "ay", "az"), np.concatenate([SAMPLES, -SAMPLES]).T, strict=True))
    table(tmp_path / "a.csv", columns | {"label": np.tile(labels(), 2), "subject": np.repeat([7, 8], len(SAMPLES))})
    found = [(own.subject, own.last, own.bounds.tolist()) for own in stretches(tmp_path / "a.csv")]
    assert found == [(subject, len(SAMPLES), BOUNDS[:4]) for subject in "78"]


def test_a_file_for_each_sensor_is_one_recording_over_the_time_that_they_share(tmp_path):
    columns = {"time": np.arange(len(SAMPLES)) / RATE, **dict(zip("xyz", SAMPLES.T, strict=True)), "label": labels()}
    table(tmp_path / "a_accelerometer.csv", columns)
    table(tmp_path / "a_gyroscope.csv", {name: values[10:] for name, values in columns.items()})
    (stretch,) = stretches(tmp_path)
    assert stretch.tracks["inertial"].values.shape == (1, len(SAMPLES) - 10, 1, 6)
    assert (stretch.bounds + 10).tolist() == BOUNDS[:4]


def test_labels_keep_their_frames_where_a_pose_table_skips_some(tmp_path):
    frames = np.delete(np.arange(len(SAMPLES)), range(5, 15))
    names = [f"{axis}{joint}" for joint in range(20) for axis in "xyz"]
    columns = dict(zip(names, as_poses(SAMPLES)[frames].reshape(len(frames), -1).T, strict=True))
    table(tmp_path / "a.csv", {"frame": frames, **columns, "label": labels()[frames]})
    (stretch,) = stretches(tmp_path / "a.csv", modality="skeleton")
    assert (stretch.last, stretch.bounds.tolist()) == (len(SAMPLES), BOUNDS[:4])
