import dataclasses
import json

import numpy as np
import pytest

from fastfusion import data, layouts
from fastfusion.errors import InputError
from tests.data.bodies import performance, sensor_channels
from tests.data.cleaning.test_find_layout import FIFTEEN
from tests.data.estimators import ultralytics
from tests.data.files import csv_text, write

AXIS_AFTER_AXIS = "the x of every joint and then the y.*data.layout"


def rows(root, clips):
    for number, clip in enumerate(clips):
        write(root / "ab"[number % 2] / f"pose{number}.csv", csv_text(clip.reshape(len(clip), -1)))
    return root


@pytest.mark.parametrize("joints", [11, 14, 15])
@pytest.mark.parametrize("kind", ["xy", "xyz", "xyz centred", "xyzc"])
def test_rows_of_one_axis_after_another_are_refused_for_any_joints(tmp_path, joints, kind):
    channels = kind.split()[0]
    clips = [performance(number, axes=2 if kind == "xy" else 3)[:, FIFTEEN[:joints]] for number in range(4)]
    if kind == "xyz centred":
        clips = [clip - clip[:, :1] + 1e-3 for clip in clips]
    if kind == "xyzc":
        clips = [np.dstack([clip, np.random.default_rng(0).uniform(0.8, 1, clip.shape[:2])]) for clip in clips]
    assert data.load(rows(tmp_path / "right", clips), channels=channels).format.channels == channels
    with pytest.raises(InputError, match=AXIS_AFTER_AXIS):
        data.load(rows(tmp_path / "wrong", [clip.swapaxes(1, 2) for clip in clips]), channels=channels)


def test_a_layout_of_ones_own_does_not_hide_them(tmp_path):
    clips = [performance(number)[:, FIFTEEN] for number in range(4)]
    found = data.load(rows(tmp_path / "right", clips), channels="xyz").format.layout
    layout = dataclasses.replace(found, name="mine", mirror=((3, 4), (5, 6), (7, 8), (9, 10), (11, 12), (13, 14)))
    assert data.load(tmp_path / "right", layout=layout).format.layout == layout
    with pytest.raises(InputError, match=AXIS_AFTER_AXIS):
        data.load(rows(tmp_path / "wrong", [clip.swapaxes(1, 2) for clip in clips]), layout=layout)


def test_a_few_sensors_on_an_axis_of_their_own_are_no_skeleton(tmp_path):
    signals = np.stack([sensor_channels(number, 100, 6) for number in range(4)])
    for number, signal in enumerate(signals):
        for word in ("take", "imu", "skeleton"):
            write(tmp_path / word / "ab"[number % 2] / f"{word}{number}.npy", signal.reshape(100, 2, 3))
    (tmp_path / "take").rename(tmp_path / "plain")
    write(tmp_path / "stack" / "X.npy", signals.reshape(4, 100, 2, 3))
    write(tmp_path / "stack" / "y.npy", np.arange(4) % 2)
    for folder in (tmp_path / "plain", tmp_path / "stack"):
        with pytest.raises(InputError, match=r"\[frames, 2, 3\] could be sensors or joints.*modalities.*data.channels"):
            data.load(folder)
        np.testing.assert_array_equal(data.load(folder, modalities=["inertial"]).inertial[0][0, :, 0], signals[0])
        assert data.load(folder, channels="xyz").format.layout.name == "found2"
    np.testing.assert_array_equal(data.load(tmp_path / "imu").inertial[0][0, :, 0], signals[0])
    assert data.load(tmp_path / "skeleton").format.layout.name == "found2"


def alphapose(folder, frames):
    records = [{"image_id": f"{n}.jpg", "keypoints": pose.ravel().tolist()} for n, (pose,) in enumerate(frames)]
    write(folder.with_suffix(".json"), json.dumps(records))


@pytest.mark.parametrize("save", [alphapose, ultralytics])
@pytest.mark.parametrize("name", ["coco17", "h36m17", "found17"])
def test_the_bones_decide_what_an_estimators_17_joints_are(tmp_path, save, name):
    order = np.random.default_rng(0).permutation(17) if name == "found17" else slice(None)
    for number in range(4):
        points = performance(number, layouts.BUILT_IN.get(name, layouts.COCO17), 2)[:20, order]
        save(tmp_path / "ab"[number % 2] / str(number), np.dstack([points, np.full(points.shape[:2], 0.9)])[:, None])
    assert data.load(tmp_path).format.layout.name == name
    if name != "coco17":
        with pytest.raises(InputError, match="not in the order of coco17"):
            data.load(tmp_path, layout="coco17")
