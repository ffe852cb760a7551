import numpy as np
import pytest

from fastfusion import data
from fastfusion.errors import InputError
from tests.data.files import column_names, csv_text, person, write
from tests.videos import counting_frames, write_video


def clip(folder, *, sensor_seconds=3, video_frames=45, poses=30, clock=True):
    """Poses at 10 a second, a sensor at 50 and video at 15."""
    rows = np.c_[np.arange(poses) / 10, person(frames=poses).reshape(poses, -1)]
    write(folder / "1_pose.csv", csv_text(rows, ["time", *column_names()]) if clock else csv_text(rows[:, 1:]))
    times = np.arange(50 * sensor_seconds) / 50
    write(folder / "1_acc.csv", csv_text(np.c_[times, np.sin(times), np.cos(times)], ["time", "acc_x", "acc_y"]))
    write_video(folder / "1.avi", counting_frames(video_frames))
    return folder.parent


@pytest.mark.parametrize(
    "change",
    [{}, {"sensor_seconds": 3.8}, {"clock": False, "poses": 9}, {"poses": 50, "sensor_seconds": 5, "video_frames": 50}],
)
def test_close_or_nominal_durations_load(tmp_path, change):
    assert data.load(clip(tmp_path / "wave", **change)).modalities == data.MODALITIES


@pytest.mark.parametrize(
    ("change", "message", "rest"),
    [
        ({"sensor_seconds": 9}, r"1_acc\.csv of the same clip lasts 9\.0 s", ("skeleton", "rgb")),
        ({"video_frames": 15}, r"1\.avi of the same clip lasts 1\.0 s", ("skeleton", "inertial")),
    ],
)
def test_durations_that_disagree_are_refused(tmp_path, change, message, rest):
    with pytest.raises(InputError, match=rf"1_pose\.csv: lasts 3\.0 s, but .*{message}.*data\.modalities"):
        data.load(clip(tmp_path / "wave", **change))
    assert data.load(tmp_path, modalities=rest).modalities == rest
    write(
        tmp_path / "manifest.csv", "label,skeleton,inertial,start_time,end_time\na,wave/1_pose.csv,wave/1_acc.csv,0,2.5"
    )
    assert data.load(tmp_path).inertial.frames.tolist() == [125]


def test_a_short_span_does_not_hide_that_its_video_has_another_length(tmp_path):
    clip(tmp_path, video_frames=15)
    write(tmp_path / "manifest.csv", "label,skeleton,rgb,start_time,end_time\na,1_pose.csv,1.avi,1,1.5")
    with pytest.raises(InputError, match=r"lasts 3\.0 s, but .*1\.avi of the same clip lasts 1\.0 s"):
        data.load(tmp_path)
