"""Time comes from a file's clock, and windows last as long as the training clips did."""

import numpy as np
import pytest
from scipy.ndimage import convolve1d

from fastfusion import data
from fastfusion.errors import InputError
from fastfusion.layouts import KINECT20
from fastfusion.training import Predictor, SlidingWindow
from tests.cli.test_commands import call
from tests.tiny_runs import skeleton_files, train, train_ucfformer

JOINTS = [f"{joint}_{axis}" for joint in KINECT20.joint_names for axis in "xyz"]
SENSORS = [f"{sensor}_{axis}" for sensor in ("acc", "gyro") for axis in "xyz"]


def at(times, values, rate=30):
    """`values`, which were recorded at `rate`, at these times."""
    columns = values.reshape(len(values), -1).T
    return np.stack([np.interp(times * rate, np.arange(len(values)), column) for column in columns], 1)


def save(path, times, values, start=0):
    header, rate = (JOINTS, 30) if values.ndim == 3 else (SENSORS, 50)
    table = np.column_stack([start + times, at(times, values, rate)])
    np.savetxt(path, table, "%.4f", ",", header=",".join(["time", *header]), comments="")
    return path


def bounds(spans):
    return [(span.start, span.end) for span in spans]


@pytest.fixture(scope="module")
def poses(clips):
    """Six seconds of actions."""
    return np.concatenate([np.load(file) for file in skeleton_files(clips)[::8]])[:180]


@pytest.fixture(scope="module")
def signal():
    return np.concatenate([clip[0, :, 0] for clip in data.synthetic(2, 1).inertial])[:300]


@pytest.fixture(scope="module")
def predictor(trained):
    return Predictor(trained)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """It knows its rates: 30 frames and 50 samples a second."""
    train_ucfformer(run := tmp_path_factory.mktemp("both"), None, "data.synthetic=true", "batch_size=64")
    return Predictor(run)


@pytest.fixture(scope="module")
def sensor(tmp_path_factory):
    run = tmp_path_factory.mktemp("sensor")
    train_ucfformer(run, None, "data.synthetic=true", "batch_size=64", "data.modalities=[inertial]")
    return Predictor(run)


def test_any_frame_rate_gives_the_same_labels_at_the_same_times(predictor, poses, tmp_path, monkeypatch):
    slider, judge = SlidingWindow(predictor, window="2s", stride="0.4s", threshold=0), predictor.judge
    # Only the movement that all three rates can hold.
    poses = at(np.arange(180) / 30, poses[::2], 15).reshape(poses.shape)

    def scan(times):
        calls = []
        monkeypatch.setattr(predictor, "judge", lambda *given: calls.append(judge(*given)) or calls[-1])
        spans = slider.scan(save(tmp_path / "a.csv", times, poses))
        return spans, np.array([list(window.probabilities.values()) for window in calls[0]])

    usual, probabilities = scan(np.arange(180) / 30)
    assert bounds(usual) == [(n / 10, (n + 20) / 10) for n in range(0, 41, 4)]
    assert len({span.label for span in usual}) > 1
    for rate in (15, 60):
        spans, at_this_rate = scan(np.arange(6 * rate) / rate)
        assert bounds(spans) == bounds(usual)
        np.testing.assert_allclose(at_this_rate, probabilities, atol=0.025)
        assert [span.label for span in spans] == [predictor.classes[best] for best in at_this_rate.argmax(1)]
        assert "does not know its training clips' rate" in slider.notes[0]
    _, one_frame_late = scan(np.arange(1, 181) / 30)
    assert np.abs(one_frame_late - probabilities).max() > 0.1


def test_a_run_learns_its_rate_from_its_clips_clocks(clips, poses, tmp_path):
    for number, file in enumerate(skeleton_files(clips)[:8]):
        (folder := tmp_path / "clips" / file.parent.name).mkdir(parents=True, exist_ok=True)
        rate = 20 if number else 60
        save(folder / f"{'abcdefgh'[number]}.csv", np.arange(1.5 * rate) / rate, np.load(file))
    assert set(data.load(tmp_path / "clips").skeleton.frames) == {30}
    train(tmp_path / "run", tmp_path / "clips", "epochs=1", "batch_size=2")
    predictor = Predictor(tmp_path / "run")
    assert bounds(SlidingWindow(predictor).scan(save(tmp_path / "a.csv", np.arange(360) / 60, poses)))[0] == (0, 1.5)
    assert bounds(SlidingWindow(predictor, fps=30).scan(poses))[0] == (0, 1.5)
    assert bounds(SlidingWindow(predictor).scan(poses))[0] == (0, 1.5)


def test_frames_still_count_frames(predictor, poses, tmp_path):
    file = save(tmp_path / "a.csv", np.arange(360) / 60, poses)
    assert bounds(SlidingWindow(predictor, window=120, stride=120).scan(file)) == [(0, 2), (2, 4), (4, 6)]
    frames = predictor.tasks[0].facts["clip_lengths"]["skeleton"]
    for recording in (file, poses):  # of a run that does not know its rate
        assert SlidingWindow(predictor, fps=60).scan(recording)[0].end == pytest.approx(frames / 60, abs=1e-3)


@pytest.mark.parametrize(("start", "first"), [(0, 0), (12, 12), (1.7e9, 0)])
def test_gaps_stay_and_times_are_the_files(predictor, sensor, poses, signal, tmp_path, start, first):
    for run, values, rate in [(predictor, poses, 30), (sensor, signal, 50)]:
        times = np.arange(6 * rate) / rate
        file = save(tmp_path / "a.csv", times[(times < 2) | (times >= 4)], values, start)
        spans = SlidingWindow(run, window="1s", stride="1s", threshold=0).scan(file)
        assert bounds(spans) == [(first + second, first + second + 1) for second in range(6)]
        assert [(span.reason or "").startswith("most") for span in spans] == [False, False, True, True, False, False]


def test_a_clip_with_a_clock_is_brought_to_the_runs_rate(both, poses, tmp_path):
    form, times = both.tasks[0].format, np.arange(120) / 60
    fast = data.read_clips([save(tmp_path / "a.csv", times, poses)], form)
    np.testing.assert_allclose(fast.skeleton[0][0], poses[:60], atol=2e-3)
    slow = data.read_clips([save(tmp_path / "a.csv", times[::6], poses)], form).skeleton[0][0]
    np.testing.assert_allclose(slow[[*range(0, 60, 3), -1]], poses[[*range(0, 60, 3), 57]], atol=2e-3)
    assert len(slow) == 60
    gapped = data.read_clips([save(tmp_path / "a.csv", np.delete(times[::2], range(20, 26)), poses)], form)
    np.testing.assert_allclose(gapped.skeleton[0][0, 26:], poses[26:60], atol=2e-3)
    assert gapped.anomalies == {"empty_frames": 6}
    uneven = np.append(0, np.cumsum(np.tile([1, 1, 1, 2, 2], 8))) / 30
    np.testing.assert_allclose(
        data.read_clips([save(tmp_path / "a.csv", uneven, poses)], form).skeleton[0][0, ::7], poses[:57:7], atol=2e-3
    )


def test_a_clock_in_whole_seconds_loses_no_frames(both, poses):
    def timed(frames):
        return data.Recording("a", np.tile(poses, (2, 1, 1))[None, :frames], times=np.arange(frames) // 30 + 5.0)

    assert data.read_clips([timed(60), timed(360)], both.tasks[0].format).skeleton.frames.tolist() == [60, 360]
    assert bounds(SlidingWindow(both, window="6s", stride="6s", fps=10).scan(timed(360))) == [(5, 11), (11, 17)]


def test_fps_does_not_change_a_timed_files_times(sensor, signal, tmp_path):
    file = save(tmp_path / "a.csv", np.arange(300) / 50, signal)
    slider = SlidingWindow(sensor, fps=25)
    assert slider.scan(file) == SlidingWindow(sensor).scan(file)
    assert (slider.scan(file)[-1].end, slider.notes) == (
        6,
        ["The recording has a clock of its own, so fps does not apply."],
    )


def test_samples_at_another_rate_are_brought_to_the_runs(sensor, signal):
    # Interpolating to 100 Hz, and the mean of three samples that precedes resampling, come to this filter.
    averaged = convolve1d(signal, [1 / 6, 2 / 3, 1 / 6], axis=0, mode="nearest")
    usual = SlidingWindow(sensor, threshold=0, window="2s", stride="2s").scan(averaged)
    doubled = SlidingWindow(sensor, threshold=0, window="2s", stride="2s", fps=100)
    spans = doubled.scan(at(np.arange(600) / 100, signal, 50))
    assert [(s.start, s.end, s.label) for s in spans] == [(s.start, s.end, s.label) for s in usual]
    assert [s.confidence for s in spans] == pytest.approx([s.confidence for s in usual], abs=2e-3)
    assert all(span.label for span in spans)


@pytest.mark.parametrize("packet", [1, 10, 7])
def test_a_packet_counts_each_of_its_samples(sensor, signal, packet):
    slider = SlidingWindow(sensor, window=100, stride=20, threshold=0)
    pushed = [slider.push(signal[start : start + packet]) for start in range(0, 300, packet)]
    assert slider.push(signal[:0]) is None
    live, scanned = list(filter(None, pushed)), slider.scan(signal)
    assert bounds(live) == bounds(scanned)
    assert [span.confidence for span in live] == pytest.approx([span.confidence for span in scanned], abs=1e-5)


def test_modalities_meet_by_their_clocks(both, poses, signal, tmp_path):
    skeleton = save(tmp_path / "pose.csv", np.arange(180) / 30, poses)
    slider = SlidingWindow(both, window="2s", stride="2s", threshold=0)
    on_time, early = (
        slider.scan({"skeleton": skeleton, "inertial": save(tmp_path / "imu.csv", np.arange(first, 300) / 50, signal)})
        for first in (0, -25)
    )
    assert [span.confidence for span in early] == pytest.approx([span.confidence for span in on_time], abs=1e-5)
    assert all(span.label for span in early)
    with pytest.raises(InputError, match=r"lasts 6\.0 s, but .* lasts 3\.0 s"):
        slider.scan({"skeleton": skeleton, "inertial": save(tmp_path / "imu.csv", np.arange(150) / 50, signal)})


def test_a_gap_in_one_modality_does_not_stop_the_scan(both, poses, signal, tmp_path):
    frames, samples = np.arange(180) / 30, np.arange(300) / 50
    for skeleton, sensor in [(np.delete(frames, range(45, 90)), samples), (frames, np.delete(samples, range(50, 150)))]:
        files = save(tmp_path / "pose.csv", skeleton, poses), save(tmp_path / "imu.csv", sensor, signal)
        spans = SlidingWindow(both, window="3s", stride="3s").scan(dict(zip(both.modalities, files, strict=True)))
        assert bounds(spans) == [(0, 3), (3, 6)]


def test_sliding_and_live_prediction_give_the_notes_of_predict(trained, predictor, poses, tmp_path, capsys):
    holed = poses.copy()
    holed[70:74, 3] = np.nan
    np.save(tmp_path / "a.npy", holed)
    notes = call(capsys, "predict", trained, tmp_path / "a.npy")[2]
    assert "4 missing joint" in notes
    assert call(capsys, "predict", trained, tmp_path / "a.npy", "--sliding")[2] == notes
    slider = SlidingWindow(predictor, window=60, stride=60)
    assert [slider.notes for frame in holed if slider.push(frame)] == [[], notes.splitlines(), []]
    z_up = poses[..., [0, 2, 1]]
    live = [span.reason for frame in z_up if (span := slider.push(frame))]
    assert live == [span.reason for span in slider.scan(z_up)] == [predictor.predict(z_up[:60]).reason] * 3


@pytest.mark.parametrize("window", [0, "1.5", "-2s", "nans", "2 min", 10**9])
def test_a_window_is_seconds_or_whole_frames(predictor, window):
    with pytest.raises(InputError, match=r"window must be seconds, such as 1\.5s, or frames"):
        SlidingWindow(predictor, window=window)
