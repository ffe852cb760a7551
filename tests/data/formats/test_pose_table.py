import numpy as np
import pandas as pd
import pytest

from fastfusion import data, layouts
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
        ("Recorded on, Monday\n" + NAMED, "title"),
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
        (csv_text(np.c_[np.arange(9) / 30, MEDIAPIPE]), "25 joints of 4 channels or 33 joints of 3"),
        (csv_text(np.c_[120 + np.arange(4), MEDIAPIPE[:4]]), "25 joints of 4 channels or 33 joints of 3"),
        (csv_text(np.c_[MEDIAPIPE, np.full(9, 2)]), "could hold"),
        (csv_text([[0, *MEDIAPIPE[0]]]), "25 joints of 4 channels or 33 joints of 3 channels.*data.layout"),
        (csv_text([[*row, 2] for row in ROWS]), "52 columns of coordinates do not fit.*Name the columns"),
        (
            csv_text(person(), column_names([f"hip{'x' * n}" for n in range(17)], pattern="{joint}_{channel}")),
            "data.layout",
        ),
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
