import numpy as np
import pandas as pd
import pytest

from fastfusion import data, layouts
from fastfusion.data.formats.registry import FileReader
from fastfusion.errors import InputError
from tests.data.files import column_names, csv_text, person, write

CLIP = person(frames=9, channels="xyc")
ROWS = CLIP.reshape(9, -1).tolist()
NAMES = column_names(17, ("x", "y", "conf"))
PLAIN, NAMED = csv_text(ROWS), csv_text(ROWS, NAMES)
BY_JOINT_NAME = pd.DataFrame(
    ROWS, columns=column_names(layouts.COCO17.joint_names, ("x", "y", "score"), "{joint}_{channel}")
)
MEDIAPIPE = person(0, 9, layouts.MEDIAPIPE33, "xyz").reshape(9, -1) / 640
CLOUD = np.random.default_rng(0).normal(size=(5, 99))  # all channels alike, so that the values decide nothing
FORMS = {
    "no header": PLAIN,
    "header": NAMED,
    "CRLF and BOM": "\ufeff" + NAMED.replace("\n", "\r\n"),
    "BOM without a header": "\ufeff" + PLAIN,
    "CR": PLAIN.replace("\n", "\r"),
    "blank rows": "\n" + NAMED.replace("\n", "\n \n" + "," * 50 + "\n"),
    "tabs": NAMED.replace(",", "\t"),
    "spaces": PLAIN.replace(",", "  "),
    "spaces after commas": NAMED.replace(",", ", "),
    "trailing commas": PLAIN.replace("\n", ",\n"),
    "trailing commas and a header": NAMED.replace("\n", ",\n"),
    "quotes": pd.DataFrame(ROWS, columns=NAMES).to_csv(index=False, quoting=1),
    "decimal commas": NAMED.replace(",", ";").replace(".", ","),
    "decimal commas without a header": PLAIN.replace(",", ";").replace(".", ","),
    "title": "Session 4\n\n" + NAMED,
    "title in two cells": "Recorded on, Monday\n" + NAMED,
    "a label at the end": csv_text([[*row, 2] for row in ROWS]),
    "padded title": "Session 4" + "," * 50 + "\n" + PLAIN,
    "savetxt header": "# " + NAMED,
    "upper case": NAMED.upper(),
    "pandas": pd.DataFrame(ROWS).to_csv(),
    "pandas without an index": pd.DataFrame(ROWS).to_csv(index=False),
    "pandas without a header": pd.DataFrame(ROWS).to_csv(header=False),
    "pandas saved twice": pd.DataFrame(ROWS, columns=NAMES).rename_axis("Unnamed: 0").reset_index().to_csv(),
    "unnamed frame and time": csv_text([[40 + n, n / 30, *row] for n, row in enumerate(ROWS)]),
    "bookkeeping": csv_text(
        [[n, n / 30, 7, "wave", 5, 0.9, *row] for n, row in enumerate(ROWS)],
        ["Frame", "time (s)", "track_id", "label", "bbox_x", "confidence", *NAMES],
    ),
    "frames out of order": csv_text([[10 * n, *row] for n, row in enumerate(ROWS)][::-1], ["frame", *NAMES]),
    "columns sorted as text": pd.DataFrame(ROWS, columns=NAMES).sort_index(axis=1).to_csv(index=False),
    "joint names in alphabetical order": BY_JOINT_NAME.sort_index(axis=1).to_csv(index=False),
    "short joint names, right side first": BY_JOINT_NAME.iloc[:, ::-1]
    .rename(columns=lambda name: "kp_" + name.replace("left", "L").replace("right", "R"))
    .to_csv(index=False),
    "a detector's box": csv_text(
        [[1, 2, 3, 4, 0.9, *row] for row in ROWS], ["x1", "y1", "x2", "y2", "conf", *(f"kp_{name}" for name in NAMES)]
    ),
    "a row for each joint": csv_text(
        [[t, v, *CLIP[t, v]] for v in reversed(range(17)) for t in range(9)], ["frame", "keypoint", "x", "y", "score"]
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_saved_form_gives_the_same_skeleton(tmp_path, form):
    np.testing.assert_array_equal(data.read_skeleton(write(tmp_path / "é 1.CSV", FORMS[form])), CLIP[None])


@pytest.mark.parametrize(
    "text", [csv_text(ROWS[:1]), csv_text(ROWS[:1], NAMES), pd.DataFrame(ROWS[:1]).to_csv(header=False)]
)
def test_one_frame(tmp_path, text):
    np.testing.assert_array_equal(data.read_skeleton(write(tmp_path / "a.csv", text)), CLIP[None, :1])


@pytest.mark.parametrize("frames", [2, 6])
def test_an_index_is_not_mistaken_for_another_layouts_column(tmp_path, frames):
    clip = person(0, frames, layouts.MEDIAPIPE33, "xyz")  # 1 + 33 × 3 = 25 × 4
    path = write(tmp_path / "a.csv", pd.DataFrame(clip.reshape(frames, -1)).to_csv(header=False))
    np.testing.assert_array_equal(data.read_skeleton(path), clip[None])


def test_a_rising_coordinate_is_not_mistaken_for_a_clock(tmp_path):
    clip = np.tile(np.random.default_rng(0).normal(size=(17, 3)), (30, 1, 1))  # 17 × 3 = 1 + 25 × 2
    clip[:, 0, 0] = np.sin(np.arange(30) / 25)
    path = write(tmp_path / "a.csv", csv_text(clip.reshape(30, -1)))
    np.testing.assert_allclose(data.read_skeleton(path), clip[None], rtol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (NAMED[:-60], r"line 10 is \d+ wide, but line 1 has 51"),
        (NAMED + "Total,1\n", "line 11 is 2 wide"),
        ("Recorded on, Monday\n" + PLAIN, "title"),
        (NAMED + NAMED, "line 11, column x0: 'x0' is not a number"),
        ("oops" + PLAIN, "line 1, column 1: 'oops.*' is not a number"),
        (csv_text([["1,234"] * 34], delimiter=";"), "decimals or thousands"),
        (csv_text([row[:-5] for row in ROWS]), "46 columns of coordinates do not fit"),
        (csv_text(np.random.default_rng(0).normal(size=(3, 66))), "33 joints of 2 channels or 22 joints of 3"),
        (NAMED.replace("y3,", "x3,"), "x3 repeats x3"),
        (NAMED.replace("y3,", "why,"), "x3 has no matching y"),
        (NAMED.replace("conf", "third"), "depth or confidence"),
        (csv_text([[0, *row] for row in ROWS], ["frame", *NAMES]), "frame 0 has more than one row.*track_id"),
        (csv_text([[n * n * 10**7 + n, *row] for n, row in enumerate(ROWS)], ["frame", *NAMES]), "over the limit"),
        (csv_text([[n, *ROWS[0]] for n in (0, 1, 90_000)], ["frame", *NAMES]), "is one mistyped"),
        (csv_text(np.c_[np.arange(5) / 30, CLOUD]), "25 joints of 4 channels or 33 joints of 3.*data.layout"),
        (csv_text(np.c_[np.full(5, 2), (100 * CLOUD).round()]), "25 joints of 4 channels or 33 joints of 3"),
        (csv_text([[*row, row[0]] for row in ROWS]), "52 columns of coordinates do not fit.*Name the columns"),
        (
            csv_text([[0, n, *ROWS[0]] for n in range(65)], ["frame", "track_id", *NAMES]),
            "65 bodies are over the limit",
        ),
        (NAMED.encode("utf-16"), "not UTF-8"),
        ("\n", "empty"),
        (csv_text([], NAMES), "no rows"),
    ],
    ids=lambda value: "" if len(value) > 50 else None,
)
def test_anything_doubtful_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"a\.csv: .*{message}"):
        data.read_skeleton(write(tmp_path / "a.csv", content))


def test_column_names_say_what_the_channels_are(tmp_path):
    mediapipe = column_names(33, ("x", "y", "z", "visibility", "presence"), "landmark_{joint}.{channel}")
    values = person(layout=layouts.MEDIAPIPE33, channels="xyzcc")
    for text, channels in [(NAMED, "xyc"), (NAMED.replace("conf", "z"), "xyz"), (csv_text(values, mediapipe), "xyzc")]:
        assert data.read_clips([write(tmp_path / "a.csv", text)]).format.channels == channels
    flat = data.read_clips([tmp_path / "a.csv"], channels="xyc")
    assert np.array_equal(flat.skeleton[0][0, ..., 2], values[..., 3])


def tracked(tmp_path, tracks):
    rows = [[frame, name, *pose.ravel()] for name, start, poses in tracks for frame, pose in enumerate(poses, start)]
    np.random.default_rng(0).shuffle(rows)
    return write(tmp_path / "a.csv", csv_text(rows, ["frame", "track_id", *column_names()]))


def test_the_actor_is_found_among_bystanders_and_across_a_change_of_id(tmp_path):
    actor = person(1, 40)
    passing = person(2, 30) / 3 + np.arange(30)[:, None, None] * [20, 0]
    watching = np.repeat(1.2 * person(3, 1), 40, 0) + np.array([300, 0])
    path = tracked(
        tmp_path, [(1, 0, watching), (2, 5, passing), ("", 0, actor[:2]), (9, 2, actor[2:22]), (4, 22, actor[22:])]
    )
    np.testing.assert_array_equal(data.read_skeleton(path)[0], actor)
    clips, alone = data.read_clips([path]), data.read_clips([actor])
    assert clips.format.persons == 1 and np.array_equal(clips.skeleton[0], alone.skeleton[0])
    assert data.read_clips([path], persons=2).skeleton.bodies.tolist() == [2]
    assert np.array_equal(
        data.read_clips([data.read_recording(path, clips.format)], clips.format).skeleton[0], clips.skeleton[0]
    )


def test_a_stranger_who_arrives_later_is_not_joined_to_the_actor(tmp_path):
    bodies = data.read_skeleton(tracked(tmp_path, [(1, 0, person(1, 20)), (2, 20, person(2, 5) + np.array([500, 0]))]))
    assert bodies.any((2, 3)).sum(1).tolist() == [20, 5]


def test_each_window_of_a_long_recording_finds_its_own_actor(tmp_path):
    visitors = [person(number, 10) for number in range(12)]
    path = tracked(tmp_path, [(number, 400 * number, poses) for number, poses in enumerate(visitors)])
    expected = data.read_clips(visitors)
    recording = data.read_recording(path, expected.format)
    windows = data.read_clips([recording[:, start : start + 60] for start in range(0, 4800, 400)], expected.format)
    assert np.array_equal(windows.skeleton.values, expected.skeleton.values)


@pytest.mark.parametrize("second_start", [19, 60], ids=["sharing a frame", "after an occlusion"])
def test_a_lone_actor_with_a_new_id_loses_no_frames(tmp_path, second_start):
    actor = person(1, 90)
    bodies = data.read_skeleton(tracked(tmp_path, [(1, 0, actor[:20]), (2, second_start, actor[second_start:] + 40)]))
    assert bodies.any((2, 3)).sum(1).tolist() == [len({*range(20), *range(second_start, 90)})]


def test_detections_that_trade_places_are_untangled(tmp_path):
    people = [person(1, 28), np.repeat(person(2, 1), 28, 0) + np.array([400, 0])]
    pieces = [((n + start // 7) % 2, start, people[n][start : start + 7]) for n in (0, 1) for start in range(0, 28, 7)]
    np.testing.assert_array_equal(data.read_skeleton(tracked(tmp_path, pieces)), people)


def test_a_walker_is_not_taken_for_a_clock(tmp_path):
    clip = person(frames=12, channels="xyz") + np.arange(12)[:, None, None] * np.array([40, 0, 0])
    np.testing.assert_array_equal(data.read_skeleton(write(tmp_path / "a.csv", csv_text(clip))), clip[None])


def test_joint_names_tell_openpose_from_the_kinect(tmp_path):
    def saved(layout, spell):
        names = column_names(map(spell, layout.joint_names), pattern="{joint}_{channel}")
        return write(tmp_path / f"{layout.name}.csv", csv_text(person(layout=layout), names))

    openpose = saved(
        layouts.OPENPOSE25, lambda name: name.title().replace("Left_", "L").replace("Right_", "R").replace("_", "")
    )
    kinect = saved(
        layouts.NTU25, lambda name: "".join(sorted(name.title().split("_"), key=("Left", "Right").__contains__))
    )
    assert [data.read_clips([path]).format.layout.name for path in (openpose, kinect)] == ["openpose25", "ntu25"]
    with pytest.raises(InputError, match="another layout than ntu25"):
        data.read_clips([kinect, kinect, openpose])


def recording(tmp_path, text, **hints):
    return FileReader(**hints).skeleton(data.Source(write(tmp_path / "a.csv", text)))


@pytest.mark.parametrize("frames", [5, 7, 20])
@pytest.mark.parametrize(
    ("layout", "channels"), [(layouts.MEDIAPIPE33, "xyz"), (layouts.NTU25, "xy")], ids=["33", "25"]
)
@pytest.mark.parametrize("place", ["first", "last"])
def test_an_unnamed_clock_that_jitters_is_no_coordinate(tmp_path, frames, layout, channels, place):
    clip, times = person(0, frames, layout, channels), np.random.default_rng(0).uniform(0.025, 0.04, frames).cumsum()
    parts = [times[:, None].round(4), clip.reshape(frames, -1)]
    found = recording(tmp_path, csv_text(np.hstack(parts if place == "first" else parts[::-1])))
    np.testing.assert_array_equal(found.values, clip[None])
    np.testing.assert_allclose(found.times, times, atol=1e-4)


@pytest.mark.parametrize(
    "rows",
    [
        np.c_[np.arange(9) / 30, MEDIAPIPE],
        np.c_[120 + np.arange(4), MEDIAPIPE[:4]],
        np.c_[MEDIAPIPE, np.full(9, 2)],
        np.c_[0, MEDIAPIPE[:1]],
    ],
    ids=["time", "frame", "label", "one row"],
)
def test_one_more_column_does_not_make_another_layout(tmp_path, rows):
    values = recording(tmp_path, csv_text(rows)).values
    np.testing.assert_array_equal(values, MEDIAPIPE[: len(rows)].reshape(1, -1, 33, 3))


def test_the_values_tell_how_many_channels_a_joint_has(tmp_path):
    for clip in (person(layout=layouts.MEDIAPIPE33), person(0, 6, layouts.NTU25, "xyz")[:, 8:22]):  # 66 and 42 columns
        np.testing.assert_array_equal(recording(tmp_path, csv_text(clip)).values, clip[None])
    fifteen = person(channels="xyz")[:, 2:]
    np.testing.assert_array_equal(recording(tmp_path, csv_text(fifteen), channels="xyz").values, fifteen[None])


def test_missing_joints_at_the_edge_are_not_taken_for_labels(tmp_path):
    clip = person(0, 9, layouts.OPENPOSE18) + np.float32(0.01)  # 18 × 2 = 17 × 2 + 2
    clip[:, -1] = 0
    np.testing.assert_array_equal(recording(tmp_path, csv_text(clip)).values, clip[None])


def test_joint_columns_can_be_listed(tmp_path):
    text = csv_text(np.c_[np.random.default_rng(0).normal(size=(9, 3)), ROWS])
    np.testing.assert_array_equal(recording(tmp_path, text, joint_columns=("4-54",)).values, CLIP[None])


def test_an_unnamed_frame_number_that_skips_and_repeats(tmp_path):
    clip, numbers = (
        person(0, 8, layouts.KINECT20, "xyz") / 640 + np.float32(0.1),
        [100, 104, 106, 110, 112, 114, 118, 122],
    )
    rows = [[numbers[frame], *clip[frame].ravel()] for frame in (0, 0, 1, 2, 3, 4, 5, 5, 6, 7)]
    found = recording(tmp_path, csv_text(rows, delimiter="  "))
    assert np.array_equal(found.values, clip[None]) and found.frame_numbers.tolist() == numbers and found.times is None
    assert data.load(tmp_path / "a.csv", cache=False).format.channels == "xyz"


def test_a_stranger_in_one_frame_needs_no_track(tmp_path):
    rows = [[frame, *row] for frame, row in enumerate(ROWS)]
    rows.insert(4, [4, *(CLIP[4] + [500, 0, 0]).ravel()])
    np.testing.assert_array_equal(
        data.read_skeleton(write(tmp_path / "a.csv", csv_text(rows, ["frame", *NAMES])))[0], CLIP
    )


def test_a_row_for_each_joint_without_any_numbering(tmp_path):
    clip = person(0, 4, layouts.KINECT20, "xyzc")
    path = write(tmp_path / "a.txt", csv_text(clip.reshape(-1, 4), delimiter=" "))
    assert data.modality_of(path) == "skeleton" and np.array_equal(data.read_skeleton(path), clip[None])
    msr = write(tmp_path / "a01_s02_e03_skeleton3D.txt", path.read_text())
    assert data.load(msr, cache=False).format.layout == layouts.MSR20
    with pytest.raises(InputError, match="77 rows are not whole frames of 20 joints"):
        data.read_skeleton(write(path, csv_text(clip.reshape(-1, 4)[:-3])))
    swinging = np.sin(2 * np.pi * np.arange(200)[:, None] / 20 + np.arange(3))
    assert data.modality_of(write(path, csv_text(swinging))) == "inertial"


@pytest.mark.parametrize("with_frames", [False, True])
def test_a_gap_in_the_clock_stays_a_gap(tmp_path, with_frames):
    ticks = [0, 1, 2, 3, 10, 11, 12, 13, 14]
    frame = pd.DataFrame(ROWS, columns=NAMES).assign(time_ms=[1000 * tick / 60 for tick in ticks])
    found = recording(tmp_path, (frame.assign(frame=range(9)) if with_frames else frame).to_csv(index=False))
    np.testing.assert_allclose(found.times, np.arange(15) / 60)
    assert np.array_equal(found.values[0, ticks], CLIP) and np.isnan(found.values[0, 4:10]).all()


def test_a_time_that_numbers_the_rows_is_no_clock(tmp_path):
    assert recording(tmp_path, pd.DataFrame(ROWS, columns=NAMES).assign(time=range(9)).to_csv()).times is None


def test_a_skeletons_clock_must_not_start_again(tmp_path):
    frame = pd.DataFrame(ROWS * 6, columns=NAMES).assign(time=np.r_[0:27, 0.5:27] / 30)
    with pytest.raises(InputError, match="line 29, column time: the clock jumps back"):
        recording(tmp_path, frame.to_csv(index=False))


def test_people_who_all_have_the_id_minus_one_are_matched_by_position(tmp_path):
    people = [person(1, 12), person(2, 12) / 2 + np.array([600, 0])]
    path = tracked(tmp_path, [(-1, 0, poses) for poses in people])
    np.testing.assert_array_equal(data.read_skeleton(path), people)


def test_a_layout_never_overrides_the_names(tmp_path):
    def named(names):
        values = person(layout=layouts.MEDIAPIPE33)[:, : len(names)]
        return values, csv_text(values, column_names(names, pattern="{joint}_{channel}"))

    all_names, coco = layouts.MEDIAPIPE33.joint_names, layouts.COCO17
    subset = ("nose", *all_names[11:17], *all_names[23:])
    with pytest.raises(InputError, match="left_shoulder stands where left_eye would"):
        recording(tmp_path, named(subset)[1], layout=coco)
    found = recording(tmp_path, named(subset)[1])
    assert found.layout is None and found.joint_names == subset

    values, text = named(all_names)
    by_name = values[None, :, [all_names.index(name) for name in coco.joint_names]]
    np.testing.assert_array_equal(recording(tmp_path, text, layout=coco).values, by_name)
    values, text = named([name.replace("wrist", "hand") for name in coco.joint_names])
    np.testing.assert_array_equal(recording(tmp_path, text, layout=coco).values, values[None])


def test_orientations_and_sensors_beside_the_joints_are_no_joints(tmp_path):
    extra = column_names(["head_orientation", "wrist_acc"], "xyz", "{joint}_{channel}")
    path = write(tmp_path / "a.csv", BY_JOINT_NAME.assign(**dict.fromkeys(extra, 0.5)).to_csv(index=False))
    assert data.modality_of(path) == "skeleton" and np.array_equal(data.read_skeleton(path), CLIP[None])


def test_of_two_equally_prominent_people_the_first_in_the_file_comes_first(tmp_path):
    poses = np.random.default_rng(1).uniform(10, 170, (1, 17, 2)).round(1) + np.arange(12)[:, None, None]
    names = ["frame", "person_id", *(f"{joint}_{axis}" for joint in layouts.COCO17.joint_names for axis in "xy")]
    for shift in range(500, 1500, 100):
        rows = [[n, -1, *np.add(pose, [x, 0]).ravel()] for n, pose in enumerate(poses) for x in (0, shift)]
        read = data.read_skeleton(write(tmp_path / "two.csv", csv_text(np.array(rows), names)))
        np.testing.assert_allclose(read, [poses, np.add(poses, [shift, 0])], atol=1e-3)
