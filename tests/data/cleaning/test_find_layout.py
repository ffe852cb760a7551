import dataclasses
import json

import numpy as np
import pytest

from fastfusion import data, layouts, training
from fastfusion.data import ClipFormat
from fastfusion.data.cleaning.find_layout import choose_layout
from fastfusion.data.cleaning.skeleton import fit_skeleton
from fastfusion.errors import InputError
from fastfusion.runs.folder import Run
from tests.data.bodies import performance, sensor_channels
from tests.data.files import column_names, csv_text, person, write
from tests.tiny_runs import train

SHUFFLED = np.random.default_rng(0).permutation(20)
FIFTEEN = [1, 0, 3, 8, 4, 16, 12, 9, 5, 17, 13, 10, 6, 18, 14]  # of kinect20's


def folders(root, joints=slice(None), numbers=range(8), **options):
    for number in numbers:
        write(root / "ab"[number % 2] / f"{number}.npy", performance(number, **options)[:, joints])
    return root


def bones(layout):
    return {frozenset(bone) for bone in enumerate(layout.parents) if bone[0] != bone[1]}


@pytest.mark.parametrize("name", ["coco17", "h36m17", "openpose18", "utd20", "msr20", "openpose25"])
def test_unnamed_joints_get_the_layout_that_fits(tmp_path, name):
    found = data.load(folders(tmp_path, layout=layouts.BUILT_IN[name], axes=2)).format
    assert (found.layout.name, found.y_down) == (name, True)


def test_a_few_still_frames_in_human36ms_order_are_not_coco17(tmp_path):
    path = write(tmp_path / "clip.npy", performance(0, layouts.H36M17, 2)[:3])
    assert data.load(path).format.layout == layouts.H36M17
    with pytest.raises(InputError, match=r"not in the order of coco17, but fit h36m17\. Correct data\.layout"):
        data.load(path, layout="coco17")


def test_a_stated_layout_is_refused_only_against_clear_evidence(tmp_path):
    with pytest.raises(InputError, match="not in the order of kinect20, whose bones"):
        data.load(folders(tmp_path / "shuffled", SHUFFLED), layout="kinect20")
    assert data.read_clips([person()], layout="h36m17").format.layout == layouts.H36M17
    longer = layouts.KINECT20.to_dict() | {"name": "mine"}
    longer["parents"][12] = longer["parents"][16] = 2  # the hips hang from the neck, as OpenPose's do
    assert data.load(folders(tmp_path / "plain"), layout=longer).format.layout.name == "mine"


def test_an_unknown_order_gets_most_of_its_true_bones(tmp_path):
    dataset = data.load(folders(tmp_path, SHUFFLED))
    found, true = dataset.format.layout, layouts.KINECT20.reordered("true", SHUFFLED.tolist())
    assert found.name == "found20" and len(bones(found)) == 19 and len(bones(found) & bones(true)) >= 15
    assert found.centre[0] in true.parts[0] + true.parts[3][:1] + true.parts[4][:1] and not found.mirror
    assert all(2 <= len(part) <= 6 for part in found.parts) and "found in the data" in dataset.notes[1]
    assert ClipFormat.from_dict(json.loads(json.dumps(dataset.format.to_dict()))) == dataset.format


@pytest.mark.parametrize("joints", [1, 2, 3, 4, 6, 11, 40])
def test_any_cloud_gets_a_tree_that_reaches_every_joint(joints):
    clip = np.random.default_rng(joints).normal(size=(1, joints, 3)).repeat(3, 0)
    clip[:, 4::5] = np.nan
    layout = choose_layout("", [clip], ())
    ancestors = np.arange(joints)
    for _ in range(joints):
        ancestors = np.array(layout.parents)[ancestors]
    assert set(ancestors) == set(layout.centre) and np.isfinite(clip[0, layout.centre[0]]).all()


def test_names_give_mirror_pairs_and_beat_positions():
    names = ("LASI", "RASI", "tail", "paw_r", "paw_l", "earLeft", "earRight", "lip", "rip_", "tair")
    clip = performance()[:, :10]
    layout = choose_layout("", [clip], names)
    assert (layout.joint_names, layout.mirror) == (names, ((0, 1), (4, 3), (5, 6)))
    backwards = data.Recording("a.csv", clip[None, :, ::-1], joint_names=names[::-1])
    assert np.array_equal(fit_skeleton(backwards, ClipFormat(layout)).values[0], clip)
    with pytest.raises(InputError, match="has no joint named LASI"):
        fit_skeleton(dataclasses.replace(backwards, joint_names=(*names[1:], "nose")), ClipFormat(layout))


def test_a_known_order_is_brought_into_the_formats():
    recording = data.Recording("a.txt", performance(0, layouts.MSR20)[None], layout=layouts.MSR20)
    assert np.array_equal(fit_skeleton(recording, ClipFormat(layouts.KINECT20)).values[0], performance())


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (sensor_channels().reshape(100, 20, 3), "move like sensor channels"),
        (performance(2)[:40].swapaxes(0, 1), "axis of length 40 looks like time"),
        (np.arange(4 * 300 * 2.0).reshape(4, 300, 2), "300 joints are more than the limit of 256"),
    ],
    ids=["sensors", "transposed", "too many"],
)
def test_what_is_no_skeleton_is_refused(array, message):
    with pytest.raises(InputError, match=message):
        data.read_clips([array])


def test_a_hand_that_is_measured_from_its_wrist_keeps_it():
    fingers = [[0.1 * (finger - 2), -0.4 - 0.2 * joint] for finger in range(5) for joint in range(4)]
    clips = data.read_clips([np.array([[[0, 0], *fingers]] * 3)])
    assert clips.format.layout == layouts.HAND21 and not clips.anomalies
    assert not clips.skeleton[0][0, :, 0].any() and (clips.skeleton[0][0, :, 1:, 1] > 0).all()


@pytest.mark.parametrize("joints", [FIFTEEN, [7, 11]], ids=["fifteen", "two"])
def test_any_joints_train_predict_and_fine_tune(tmp_path, joints):
    first, second = folders(tmp_path / "first", joints), folders(tmp_path / "second", joints, range(10, 16))
    options = ("epochs=1", "data.channels=xyz", "model.mag=true", "model.keep_parts=true", "input.part_dropout=0.5")
    train(tmp_path / "run", first, *options)
    train(tmp_path / "tuned", second, *options, f"init_from={tmp_path / 'run'}")
    found = data.load(first, channels="xyz").format.layout
    assert Run.open(tmp_path / "run").task.format.layout == Run.open(tmp_path / "tuned").task.format.layout == found
    assert len(joints) == 2 or data.load(second).format.layout != found
    assert training.Predictor(tmp_path / "run").predict(first / "a" / "0.npy").label in ("a", "b")


def test_tables_may_list_their_own_joints_in_any_order(tmp_path):
    names = np.array(["hind_left", "hind_right", "tail", "snout", "rump"])
    clip = performance(3)[:, [14, 18, 0, 3, 1]]
    for number, order in enumerate([[0, 1, 2, 3, 4], [4, 2, 0, 3, 1]]):
        header = column_names(names[order], "xyz", "{joint}_{channel}")
        write(tmp_path / "ab"[number] / "skeleton.csv", csv_text(clip[:, order], header))
    dataset = data.load(tmp_path, test_share=0)
    assert dataset.format.layout.joint_names == tuple(names) and dataset.format.layout.mirror == ((0, 1),)
    assert np.array_equal(dataset.skeleton[0], dataset.skeleton[1])
    assert np.array_equal(
        data.read_clips([tmp_path / "b/skeleton.csv"], dataset.format).skeleton[0], dataset.skeleton[0]
    )


@pytest.mark.parametrize("layout", [layouts.MSR20, layouts.KINECT20], ids=lambda layout: layout.name)
def test_a_file_name_of_msr_action3d_does_not_outweigh_the_bones(tmp_path, layout):
    rows = np.pad(performance(1, layout).reshape(-1, 3), [(0, 0), (0, 1)], constant_values=1)
    path = write(tmp_path / "a01_s01_e01_skeleton3D.txt", csv_text(rows, delimiter=" "))
    assert data.load(path).format.layout == layout


@pytest.mark.parametrize("order", [SHUFFLED, [3, 2, 1, 0, *range(4, 20)]], ids=["shuffled", "utd20"])
def test_one_file_in_another_order_is_named_among_many(tmp_path, order):
    write(folders(tmp_path, numbers=range(12)) / "a" / "99.npy", performance(13)[:, order])
    with pytest.raises(InputError, match=r"1 damaged file .*a/99: unlike in the other clips, the joints"):
        data.load(tmp_path)
    dataset = data.load(tmp_path, skip_damaged=True)
    assert len(dataset) == 12 and "a/99" not in dataset.names and dataset.anomalies["damaged_files"] == 1
    np.testing.assert_array_equal(dataset.skeleton[0], data.read_clips([performance(0)], dataset.format).skeleton[0])


def test_a_clip_that_shows_half_the_body_is_not_odd(tmp_path):
    half = performance(13, layouts.COCO17, 2)
    half[:, [0, 1, 3, 5, 7, 9, *range(11, 17)]] = np.nan
    write(folders(tmp_path, numbers=range(12), layout=layouts.COCO17, axes=2) / "a" / "99.npy", half)
    assert len(data.load(tmp_path)) == 13


@pytest.mark.parametrize("layout", [None, "kinect20"])
def test_rows_of_every_x_and_then_every_y_are_not_joint_after_joint(tmp_path, layout):
    for number in range(4):
        rows = performance(number).swapaxes(1, 2).reshape(-1, 60)
        write(tmp_path / "ab"[number % 2] / f"{number}.csv", csv_text(rows))
    with pytest.raises(InputError, match="the x of every joint and then the y"):
        data.load(tmp_path, layout=layout)
    named = write(tmp_path / "named.csv", csv_text(rows, [f"{axis}{n}" for axis in "xyz" for n in range(20)]))
    np.testing.assert_allclose(data.read_skeleton(named)[0], performance(3), atol=1e-5)


def test_sensors_that_are_named_after_joints_are_no_skeleton(tmp_path):
    names = [f"{joint}_{axis}" for joint in layouts.KINECT20.joint_names[4:16] for axis in "xyz"]
    for number in range(4):
        for kind in ("take", "imu"):
            write(
                tmp_path / kind / "ab"[number % 2] / f"{kind}{number}.csv",
                csv_text(sensor_channels(number, 100, 36), names),
            )
    with pytest.raises(InputError, match=r"move like sensor channels.*put the word imu"):
        data.load(tmp_path / "take")
    assert data.load(tmp_path / "imu").format.inertial_channels == 36
