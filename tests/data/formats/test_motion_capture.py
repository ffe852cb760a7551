import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from fastfusion import data
from fastfusion.data.formats.registry import FileReader
from fastfusion.errors import InputError
from tests.data.files import write

BVH = """HIERARCHY
ROOT Pelvis
{
\tOFFSET 5 5 5
\tCHANNELS 6 Xposition Yposition Zposition Zrotation Xrotation Yrotation
\tJOINT Upper back {
\t\tOFFSET 0 10 0
\t\tCHANNELS 3 Yrotation Xrotation Zrotation
\t\tJOINT rig:Top
\t\t{
\t\t\tOFFSET 1 4 2
\t\t\tCHANNELS 0
\t\t\tEnd Site
\t\t\t{
\t\t\t\tOFFSET 0 3 0
\t\t\t}
\t\t}
\t}
\tJOINT Tail
\t{
\t\tOFFSET 0 0 -7
\t\tCHANNELS 3 Zrotation Xrotation Yrotation
\t}
}
MOTION
Frames: 2
Frame Time: 0.05
0 90 0 90 0 0 0 0 0 0 0 0
1 2 3 10 20 30 40 50 60 7 8 9
"""


@pytest.mark.parametrize(
    "text", [BVH, BVH.replace("\n", "\r"), "\ufeff" + BVH.replace("\n", "\r\n").replace("\t", "  ") + "\r\n"]
)
def test_bvh_rotations_become_positions(tmp_path, text):
    recording = FileReader().skeleton(data.Source(write(tmp_path / "a.bvh", text)))
    root, back = Rotation.from_euler("ZXY", [10, 20, 30], True), Rotation.from_euler("YXZ", [40, 50, 60], True)
    neck = root.apply([0, 10, 0])
    second = np.add([[0, 0, 0], neck, neck + (root * back).apply([1, 4, 2]), root.apply([0, 0, -7])], [1, 2, 3])
    first = [[0, 90, 0], [-10, 90, 0], [-14, 91, 2], [0, 90, -7]]
    np.testing.assert_allclose(recording.values, [[first, second]], atol=1e-5)
    assert recording.times.tolist() == [0, 0.05] and recording.channels == "xyz"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (" 7 8 9", "", "announces 2 frames of 12 values, but holds 21"),
        ("Frames: 2", "Frames: 99999999", "over the limit"),
        ("\t}\n}", "}", "matching braces"),
        ("Xposition", "Xscale", "xscale is neither"),
        ("0.05", "0", "positive Frame Time"),
        ("50", "fifty", "not a readable BVH"),
    ],
)
def test_a_damaged_bvh_file_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=rf"a\.bvh: .*{message}"):
        data.read_skeleton(write(tmp_path / "a.bvh", BVH.replace(old, new)))


def test_c3d_is_named_with_the_way_to_convert_it(tmp_path):
    file = write(tmp_path / "wave" / "a.c3d", b"\2P")
    for read, path in [(data.read_skeleton, file), (data.load, file), (data.load, tmp_path)]:
        with pytest.raises(InputError, match=r"a\.c3d: C3D files are not read.*TRC.*ezc3d"):
            read(path)
