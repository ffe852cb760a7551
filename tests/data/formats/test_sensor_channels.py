"""Which columns become channels, and how they are matched to a model's."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

from fastfusion import data
from fastfusion.data.formats.tables.units import split_unit
from fastfusion.errors import InputError
from tests.data.files import csv_text, write

RANDOM = np.random.default_rng(0)
SAMPLES = RANDOM.normal(size=(40, 6)).round(3)
FRAME = pd.DataFrame(SAMPLES, columns=["acc_x", "acc_y", "acc_z", "gyro_x", "gyro_y", "gyro_z"])
ROWS = np.arange(40)
BOOKS = {
    "one label": np.full(40, 3),
    "runs of labels": ROWS // 15,
    "a counter": 1000 + ROWS,
    "a counter that starts again": (250 + ROWS) % 256,
    "a clock": 1.7e9 + ROWS / 50,
    "milliseconds": 20 * ROWS,
    "words": ["walk"] * 40,
}


def clips_of(tmp_path, text, *format, name="a.csv", **options):
    text = text if isinstance(text, str) else text.to_csv(index=False)
    return data.read_clips([{"inertial": write(tmp_path / name, text)}], *format, **options)


def samples_of(*arguments, **options):
    return clips_of(*arguments, **options).inertial[0][0, :, 0]


@pytest.mark.parametrize("book", BOOKS)
@pytest.mark.parametrize("place", [0, 6])
@pytest.mark.parametrize("header", [True, False, [f"ch{n}" for n in range(7)]], ids=["known", "no", "unknown names"])
def test_bookkeeping_is_no_channel_whatever_its_name(tmp_path, book, place, header):
    frame = FRAME.copy()
    frame.insert(place, "wert", BOOKS[book])
    np.testing.assert_allclose(samples_of(tmp_path, frame.to_csv(index=False, header=header)), SAMPLES, atol=1e-4)


def test_three_unnamed_books_are_no_sensor(tmp_path):
    text = csv_text(np.c_[np.full(40, 7), ROWS // 20, ROWS / 50, SAMPLES[:, :3]])
    np.testing.assert_allclose(samples_of(tmp_path, text), SAMPLES[:, :3], atol=1e-6)


def test_an_unnamed_label_among_the_channels_is_asked_about(tmp_path):
    with pytest.raises(InputError, match="is the column 4 a sensor's channel"):
        clips_of(tmp_path, csv_text(np.c_[SAMPLES[:, :3], np.full(40, 2), SAMPLES[:, 4:]]))


def test_raw_counts_and_short_smooth_clips_keep_their_channels(tmp_path):
    smooth = np.sin(np.arange(12)[:, None] / 10 + np.arange(6) / 20).round(4)
    for values in ((1000 * SAMPLES).round(), smooth, SAMPLES * [0, 1, 1, 1, 1, 1] + 0.25):
        np.testing.assert_allclose(samples_of(tmp_path, csv_text(values)), values, atol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        FRAME.assign(speed=RANDOM.normal(size=40)).to_csv(index=False),
        FRAME.assign(code=RANDOM.integers(0, 5, 40)).to_csv(index=False),
        csv_text(np.c_[SAMPLES, RANDOM.integers(0, 5, 40)]),
        csv_text(np.c_[SAMPLES, np.full(40, 72.5)]),
    ],
    ids=["named", "shuffled labels", "unnamed shuffled labels", "an unnamed constant"],
)
def test_a_doubtful_column_stops_until_the_channels_are_listed(tmp_path, text):
    with pytest.raises(InputError, match=r"is the column (speed|code|7) a sensor's channel\?.*data.sensor_columns"):
        clips_of(tmp_path, text)
    np.testing.assert_allclose(samples_of(tmp_path, text, sensor_columns=["1-6"]), SAMPLES, atol=1e-6)


def test_the_format_repeats_the_choice_of_columns(tmp_path):
    frame = FRAME.assign(emg=SAMPLES[::-1, 0], noise=SAMPLES[::-1, 1], zeit=ROWS / 25)
    trained = clips_of(tmp_path, frame, sensor_columns=["EMG", "acc_*"], time_column="zeit")
    saved = data.ClipFormat.from_dict(trained.format.to_dict())
    assert saved.sensors == ("emg", "acc x", "acc y", "acc z") and trained.inertial[0].shape == (1, 79, 1, 4)
    assert np.array_equal(clips_of(tmp_path, frame.iloc[:, ::-1], saved).inertial[0], trained.inertial[0])
    with pytest.raises(InputError, match=r"data\.sensor_columns names 'EMG', but the table has the columns acc_x"):
        clips_of(tmp_path, frame.drop(columns="emg"), saved)


def test_a_run_reads_whatever_columns_it_was_trained_on(tmp_path):
    form = data.ClipFormat(inertial_channels=4, sensors=("acceleration x", "acceleration y", "heat", "packet counter"))
    frame = pd.DataFrame({"PacketCounter": ROWS, "heat": 20.5, "AccelerationY": 2.0, "AccelerationX": 1.0})
    assert samples_of(tmp_path, frame.assign(noise=SAMPLES[:, 0]), form)[7].tolist() == [1, 2, 20.5, 7]


@pytest.mark.parametrize(
    "names",
    [
        ("rotationRate{X}", "acceleration{X}"),
        ("motionRotationRate{X}(rad/s)", "accelerometerAcceleration{X}(G)"),
        ("angular_velocity.{x}", "imu.acceleration.{x}"),
        ("Gyr{X}", "acc{x}"),
        ("wrist_g{x}", "wrist_a{x}"),
        ("{x}-axis (deg/s)", "{x}-axis (g)"),
    ],
)
def test_names_beat_positions(tmp_path, names):
    header = [name.format(x=axis, X=axis.upper()) for name in names for axis in "xyz"]
    text, trained = csv_text(np.roll(SAMPLES, 3, 1), header), clips_of(tmp_path, FRAME)
    assert np.array_equal(clips_of(tmp_path, text, trained.format).inertial[0], trained.inertial[0])
    with pytest.raises(InputError, match="the training files named none"):
        clips_of(tmp_path, text, dataclasses.replace(trained.format, sensors=()))


def test_one_place_on_the_body_is_not_taken_for_another(tmp_path):
    trained = clips_of(tmp_path, FRAME.add_prefix("wrist_"))
    with pytest.raises(InputError, match=r"ankle acc x.*but wrist acc x"):
        clips_of(tmp_path, FRAME.add_prefix("ankle_"), trained.format)


@pytest.mark.parametrize(
    "name", ["userAcceleration.{}", "linear_acc_{}", "FreeAcc_{}", "body_acc_{}", "gravity_acc_{}"]
)
def test_acceleration_with_gravity_is_not_taken_for_one_without(tmp_path, name):
    plain, other = FRAME.iloc[:, :3], pd.DataFrame(SAMPLES[:, 3:], columns=[name.format(axis) for axis in "xyz"])
    for trained, given in ((plain, other), (other, plain)):
        with pytest.raises(InputError, match="are needed; rename"):
            clips_of(tmp_path, given, clips_of(tmp_path, trained).format)
    on_wrist = clips_of(tmp_path, plain.add_prefix("wrist_")).format
    np.testing.assert_allclose(samples_of(tmp_path, other.join(plain), on_wrist), SAMPLES[:, :3], atol=1e-6)


@pytest.mark.parametrize("names", [["qw", "qx", "qy", "qz"], ["q0", "q1", "q2", "q3"], ["azimuth", "pitch", "roll"]])
def test_orientations_are_channels(tmp_path, names):
    frame = FRAME.join(pd.DataFrame(SAMPLES[::-1, : len(names)], columns=names))
    np.testing.assert_allclose(samples_of(tmp_path, frame), frame, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "fourth", "cause"),
    [
        ("pitch_type", lambda label: label, "as a label does"),
        ("acc1_timestamp_unix", lambda label: 100 * label + ROWS / 50, "like a clock"),
        ("array", lambda label: label * (ROWS > 5), "as a label does"),
        ("array", lambda label: 100 * label + ROWS, "like a clock"),
        ("stacked", lambda label: label / 3, "as a label does"),
    ],
)
def test_a_label_or_clock_that_passes_in_one_file_is_caught_among_several(tmp_path, name, fourth, cause):
    labels, signals = np.arange(6) % 3, np.random.default_rng(1).normal(size=(6, 40, 3)).round(3)
    clips = [np.c_[signal, fourth(label) + 0 * ROWS] for signal, label in zip(signals, labels, strict=True)]
    if name == "stacked":
        np.savez(tmp_path / "all.npz", X=clips, y=labels)
    for number, clip in enumerate(clips * (name != "stacked")):
        path = tmp_path / "abc"[labels[number]] / str(number)
        if name == "array":
            path.parent.mkdir(exist_ok=True)
            np.save(path, clip)
        else:
            write(path.with_suffix(".csv"), csv_text(clip, [*FRAME.columns[:3], name]))
    with pytest.raises(InputError, match=rf"{cause}.*data\.sensor_columns"):
        data.load(tmp_path, cache=False)
    dataset = data.load(tmp_path, cache=False, sensor_columns=["1-3"])
    np.testing.assert_allclose(dataset.inertial[0][0, :, 0], signals[0], atol=1e-6)
    for given in (clips[0], signals[0]):
        assert np.array_equal(data.read_clips([{"inertial": given}], dataset.format).inertial[0], dataset.inertial[0])


def test_a_dead_axis_and_a_slow_sensor_are_no_labels():
    signals = np.random.default_rng(1).normal(size=(6, 100, 3))
    signals[..., 1], signals[..., 2] = 0.5, signals[:, ::10, 2].repeat(10, 1)
    assert data.read_clips([{"inertial": signal} for signal in signals]).format.inertial_channels == 3


def test_phones_with_different_sensors_share_no_channel(tmp_path):
    for label, other in (("sit", "Gyroscope"), ("walk", "TotalAcceleration")):
        for name, values in (("Accelerometer", SAMPLES[:, :3]), (other, SAMPLES[:, 3:])):
            write(tmp_path / label / f"{label}1" / f"{name}.csv", csv_text(np.c_[ROWS / 50, values], [*"tzyx"]))
    with pytest.raises(InputError, match=r"total acc z.*gyro z.*data\.sensor_columns"):
        data.load(tmp_path, cache=False)
    shared = data.load(tmp_path, cache=False, sensor_columns=["acc *"])
    np.testing.assert_allclose(shared.inertial.values[:, 0], np.tile(SAMPLES[:, :3], (2, 1)), atol=1e-6)


def test_stated_units_become_those_of_the_training_files(tmp_path):
    def stating(acc, gyro):
        return [f"{name}{acc if name.startswith('acc') else gyro}" for name in FRAME]

    trained = clips_of(tmp_path, csv_text(SAMPLES, stating(" (g)", "_dps")))
    assert trained.format.sensor_units == ("g",) * 3 + ("deg/s",) * 3
    metric = SAMPLES * np.repeat([9.80665, np.pi / 180], 3)
    text = csv_text(metric, stating(" [m/s²]", " (rad/s)"))
    np.testing.assert_allclose(samples_of(tmp_path, text, trained.format), SAMPLES, atol=1e-5)
    # Where either side states none, nothing is known to need converting.
    np.testing.assert_allclose(samples_of(tmp_path, text, clips_of(tmp_path, FRAME).format), metric, atol=1e-5)
    np.testing.assert_allclose(samples_of(tmp_path, FRAME, trained.format), SAMPLES, atol=1e-6)


@pytest.mark.parametrize(
    ("unit", "spellings"),
    {
        "m/s2": ["(m/s^2)", "[m/s/s]", "_mps2", "(m s^-2)", "_ms2", "(m/(s^2))", "(meters/sec2)"],
        "deg/s": ["(°/s)", "_dps", "(degrees/sec)", "_deg_s", "[deg per s]"],
        "rad/s": ["(rad/sec)", "_rad/s", "(radians/s)"],
        "ut": ["(µT)", "(microtesla)"],
        "mm": ["_mm", "(millimetres)"],
    }.items(),
)
def test_spellings_of_units(unit, spellings):
    assert {split_unit(f"a_x{spelling}") for spelling in spellings} == {("a_x", unit)}


def test_the_finest_clock_is_used(tmp_path):
    dates = [f"2020-01-01 10:00:0{row // 20}" for row in ROWS]
    frame = pd.DataFrame({"Date": dates, "Timestamp": 1.6e9 + ROWS / 20, "AccelerationX": ROWS / 20, "Label": ""})
    np.testing.assert_allclose(samples_of(tmp_path, frame)[:, 0], np.arange(98) / 50, atol=1e-5)


def test_a_clock_runs_on_past_midnight(tmp_path):
    times = [f"23:59:{59.6 + row / 50:.2f}" if row < 20 else f"00:00:{row / 50 - 0.4:05.2f}" for row in ROWS]
    np.testing.assert_allclose(samples_of(tmp_path, FRAME.assign(time=times)), SAMPLES, atol=1e-4)


@pytest.mark.parametrize("width", [45, 60])
def test_many_sensor_columns_are_no_skeleton(tmp_path, width):
    for number in range(4):
        noise = np.random.default_rng(number).normal(size=(20, width)).round(3)
        write(tmp_path / "moving" / "ab"[number % 2] / f"{number}.txt", csv_text(noise))
        write(tmp_path / "still" / "ab"[number % 2] / f"{number}.txt", csv_text(noise[0] + noise / 100))
    for dataset in (
        data.load(tmp_path / "moving", cache=False),
        data.load(tmp_path / "still", cache=False, modalities=["inertial"]),
    ):
        assert dataset.skeleton is None and dataset.inertial[0].shape == (1, 20, 1, width)
    names = [f"imu{n}_{sensor}{axis}" for n in range(10) for sensor in "ag" for axis in "xyz"][:width]
    path = write(tmp_path / "named.csv", csv_text(noise[0] + noise / 100, names))
    assert data.modality_of(path) == "inertial"
    with pytest.raises(InputError, match="holds sensor channels"):
        data.read_skeleton(path)


def test_samples_are_not_taken_for_channels():
    clips = [{"inertial": signal} for signal in np.random.default_rng(0).normal(size=(4, 6, 100)).cumsum(2)]
    with pytest.raises(InputError, match=r"\[6, 100\] looks like \[channels, samples\]"):
        data.read_clips(clips)
    assert data.read_clips(clips, sensor_columns=["1-100"]).format.inertial_channels == 100
