"""Tables as other programs write them: with a preamble, several rows of names, or a point in each cell."""

import numpy as np
import pytest

from fastfusion import data, layouts
from fastfusion.data.formats.registry import FileReader
from fastfusion.errors import InputError
from tests.data.files import csv_text, person, write

MARKERS = np.random.default_rng(0).integers(100, 900, (4, 2, 3)).astype(np.float32)
MARKER_ROWS = MARKERS.reshape(4, -1).tolist()
SAMPLES = np.random.default_rng(1).normal(size=(21, 3)).round(3)


def recording(path):
    assert data.modality_of(path) == "skeleton"
    return FileReader().skeleton(data.Source(path))


def deeplabcut(clips, individuals=()):
    joints = [name for name in reversed(layouts.COCO17.joint_names) for _ in range(3)] * len(clips)
    rows = [["scorer", *["DLC_resnet50"] * len(joints)]]
    rows += [["individuals", *(name for name in individuals for _ in range(51))]] * bool(individuals)
    rows += [["bodyparts", *joints], ["coords", *["x", "y", "likelihood"] * (len(joints) // 3)]]
    values = np.concatenate([clip[:, ::-1] for clip in clips], 1)
    return csv_text(rows + [[frame, *pose.ravel()] for frame, pose in enumerate(values)])


def test_deeplabcut(tmp_path):
    clip = person(channels="xyc")
    found = recording(write(tmp_path / "a.csv", deeplabcut([clip])))
    assert (found.channels, found.layout) == ("xyc", layouts.COCO17)
    np.testing.assert_array_equal(found.values, clip[None])


def test_deeplabcut_with_two_individuals(tmp_path):
    clips = [person(0, channels="xyc"), person(1, channels="xyc") * np.float32([0.5, 0.5, 1]) + np.float32([600, 0, 0])]
    path = write(tmp_path / "a.csv", deeplabcut(clips, ["anna", "ben"]))
    np.testing.assert_array_equal(data.read_skeleton(path), clips)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "vicon.csv",
            "\nTrajectories\n200\n,,Anna:LASI,,,Anna:RASI,,,\nFrame,Sub Frame,X,Y,Z,X,Y,Z\n,,mm,mm,mm,mm,mm,mm\n"
            + csv_text([[frame, 0, *row] for frame, row in enumerate(MARKER_ROWS, 31)]),
        ),
        (
            "walk.trc",
            "PathFileType\t4\t(X/Y/Z)\twalk.trc\n"
            "DataRate\tCameraRate\tNumFrames\tNumMarkers\tUnits\tOrigDataRate\tOrigDataStartFrame\tOrigNumFrames\n"
            "200.00\t200.00\t4\t2\tmm\t200.00\t1\t4\nFrame#\tTime\tLASI\t\t\tRASI\n\t\tX1\tY1\tZ1\tX2\tY2\tZ2\t\n\n"
            + csv_text([[n + 1, n / 200, *row, ""] for n, row in enumerate(MARKER_ROWS)], delimiter="\t"),
        ),
    ],
    ids=["Vicon", "TRC"],
)
def test_markers(tmp_path, name, text):
    found = recording(write(tmp_path / name, text))
    assert (found.joint_names, found.unit, found.channels) == (("lasi", "rasi"), "mm", "xyz")
    np.testing.assert_array_equal(found.values, MARKERS[None])
    np.testing.assert_allclose(found.times, np.arange(4) / 200)


@pytest.mark.parametrize("cell", ["{} {} {}", '"[{}, {}, {}]"'])
def test_a_point_in_each_cell(tmp_path, cell):
    clip = person(layout=layouts.KINECT20, channels="xyz")
    names = [name.title().replace("_", "") for name in reversed(layouts.KINECT20.joint_names)]
    rows = [[*(cell.format(*joint) for joint in pose[::-1]), frame // 3] for frame, pose in enumerate(clip)]
    path = write(tmp_path / "a.csv", csv_text(rows, names, ";"))
    assert recording(path).layout == layouts.KINECT20
    np.testing.assert_array_equal(data.read_skeleton(path), clip[None])
    dataset = data.load(path, cache=False)
    assert dataset.classes == ("0", "1") and dataset.skeleton.frames.tolist() == [3, 3]


def test_spaced_thousands_are_no_points(tmp_path):
    with pytest.raises(InputError, match="'1 234' is not a number"):
        data.read_clips([{"inertial": write(tmp_path / "a.csv", "x;y;z\n1 234;2 345;3 456\n")}])


def xsens(counters, ticks):
    preamble = "// Start Time: Unknown\n// Update Rate: 100.0Hz\n// Filter Profile: human, general (46.1)\n"
    rows = [[counter, tick, *row] for counter, tick, row in zip(counters, ticks, SAMPLES, strict=True)]
    return preamble + csv_text(rows, ["PacketCounter", "SampleTimeFine", "Acc_X", "Acc_Y", "Acc_Z"], "\t")


TIMED = csv_text(np.c_[np.arange(21) / 100, SAMPLES])
SENSOR_FORMS = {
    "Xsens without a clock": xsens(range(100, 121), [""] * 21),
    "Xsens, whose counter starts again": xsens((65530 + np.arange(21)) % 65536, ["NaN"] * 21),
    "Xsens with ticks of 0.1 ms": xsens(range(21), 5_000_000 + 100 * np.arange(21)),
    "keys and values": "Device,Watch\nSample rate (Hz),100\n\n" + csv_text(SAMPLES, ["acc_x", "acc_y", "acc_z"]),
    "padded keys and values": "Device,Watch,,\nSerial,17,,\n,,,\ntime,acc_x,acc_y,acc_z\n" + TIMED,
    "a comment as wide as the table": "# x, y, z, in that order\ntime,acc_x,acc_y,acc_z\n" + TIMED,
    "a row of units": "time,acc_x,acc_y,acc_z\ns,g,g,g\n" + TIMED,
    "the sensor above its axes": ",Accelerometer,,\ntime,X,Y,Z\n" + TIMED,
}


@pytest.mark.parametrize("form", SENSOR_FORMS)
def test_sensor_files_with_more_than_one_row_above_the_data(tmp_path, form):
    plain = data.read_clips([{"inertial": write(tmp_path / "plain.csv", "time,acc_x,acc_y,acc_z\n" + TIMED)}])
    clips = data.read_clips([{"inertial": write(tmp_path / "a.txt", SENSOR_FORMS[form])}])
    assert clips.format.sensors == ("acc x", "acc y", "acc z") and plain.inertial[0].shape == (1, 11, 1, 3)
    np.testing.assert_allclose(clips.inertial[0], plain.inertial[0], atol=1e-6)


def test_lost_packets_stay_a_gap(tmp_path):
    path = write(tmp_path / "a.txt", xsens([*range(10), *range(60, 71)], [""] * 21))
    assert FileReader().inertial([data.Source(path)]).frames == 36


def test_errors_count_the_preamble(tmp_path):
    text = SENSOR_FORMS["Xsens without a clock"].replace(str(SAMPLES[2, 1]), "oops")
    with pytest.raises(InputError, match="line 7, column Acc_Y: 'oops' is not a number"):
        data.read_clips([{"inertial": write(tmp_path / "a.txt", text)}])
