import numpy as np
import pandas as pd
import pytest

from fastfusion import data
from fastfusion.errors import InputError
from tests.data.files import csv_text, write

SAMPLES = np.random.default_rng(0).normal(size=(20, 6)).round(3)
NAMES = ["acc_x", "acc_y", "acc_z", "gyro_x", "gyro_y", "gyro_z"]
FRAME = pd.DataFrame(SAMPLES, columns=NAMES)
TIMES = np.arange(20) / 50


def read(*paths, **options):
    return data.read_clips([{"inertial": paths}], **options).inertial[0][0, :, 0]


FORMS = {
    "no header": csv_text(SAMPLES),
    "index": FRAME.to_csv(),
    "index without a header": FRAME.to_csv(header=False),
    "pandas": pd.DataFrame(SAMPLES).to_csv(),
    "unnamed time": csv_text(np.c_[TIMES, SAMPLES]),
    "reversed columns": FRAME.iloc[:, ::-1].to_csv(index=False),
    "initials": csv_text(SAMPLES[:, ::-1], ["gz", "gy", "gx", "az", "ay", "ax"]),
    "units and a label": FRAME.add_suffix(" (m/s^2)")
    .assign(activity="walk", subject=3, target=1, remarks="ok", serial="00B4D7CE")
    .to_csv(index=False),
    "seconds": FRAME.assign(t=TIMES).to_csv(index=False),
    "a time that numbers the rows": FRAME.assign(timestamp=np.arange(20)).to_csv(index=False),
    "milliseconds": FRAME.assign(timestamp=1_700_000_000_000 + 20 * np.arange(20)).to_csv(index=False),
    "rows of two sensors": csv_text(
        [
            [t, kind, *row[start : start + 3]]
            for t, row in zip(TIMES, SAMPLES, strict=True)
            for kind, start in [("GYRO", 3), ("ACC", 0)]
        ],
        ["timestamp", "source", "x", "y", "z"],
    ),
    "seconds since 1970": FRAME.assign(timestamp=1.7e9 + TIMES).to_csv(index=False),
    "nanoseconds": FRAME.assign(time=1_700_000_000 * 10**9 + 20_000_000 * np.arange(20)).to_csv(index=False),
    "named unit": FRAME.assign(**{"Time (us)": 20_000 * np.arange(20)}).to_csv(index=False),
    "dates": FRAME.assign(time=[f"2024-03-01T10:00:{t:06.3f}Z" for t in TIMES]).to_csv(index=False),
    "clock times": FRAME.assign(time=[f"10:00:{t:06.3f}" for t in TIMES]).to_csv(index=False),
    "out of order, with a repeat": FRAME.assign(t=TIMES).iloc[[1, 0, 0, *range(2, 20)]].to_csv(index=False),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_saved_form_gives_the_same_samples(tmp_path, form):
    clean = data.read_clips([{"inertial": write(tmp_path / "clean.csv", FRAME.to_csv(index=False))}]).format
    np.testing.assert_allclose(read(write(tmp_path / "a.csv", FORMS[form]), format=clean), SAMPLES, atol=1e-6)


def test_arrays_follow_the_column_order_of_the_training_files(tmp_path):
    trained = data.read_clips([{"inertial": write(tmp_path / "a.csv", FORMS["reversed columns"])}])
    saved = data.ClipFormat.from_dict(trained.format.to_dict())
    assert saved == trained.format and saved.sensors[:2] == ("gyro z", "gyro y")
    as_array = data.read_recording(write(tmp_path / "b.csv", FORMS["index"]), saved, "inertial")
    assert np.array_equal(as_array, np.float32(SAMPLES[:, ::-1]))
    assert np.array_equal(data.read_clips([{"inertial": as_array}], saved).inertial[0], trained.inertial[0])


def test_one_sensor_is_never_taken_for_another(tmp_path):
    accelerometer, gyroscope = (write(tmp_path / name, csv_text(SAMPLES[:, :3])) for name in ("acc.csv", "gyro.csv"))
    with pytest.raises(InputError, match="has the channels gyro x, gyro y, gyro z, but acc x"):
        data.read_clips([{"inertial": path} for path in (accelerometer, accelerometer, gyroscope)])


def phone_log(path, start, rate, wave):
    times = start + np.cumsum(np.random.default_rng(rate).uniform(0.5, 1.5, 2 * rate)) / rate
    values = np.stack([wave(times) + axis for axis in (2, 1, 0)], 1)
    rows = [[round((1.7e9 + t) * 1e9), t, *row] for t, row in zip(times, values, strict=True)]
    return write(path, csv_text(rows, ["time", "seconds_elapsed", "z", "y", "x"])), times


def test_separate_files_at_uneven_rates_meet_on_one_grid(tmp_path):
    gyroscope, late = phone_log(tmp_path / "Gyroscope.csv", 0.3, 37, np.cos)
    accelerometer, early = phone_log(tmp_path / "Accelerometer.csv", 0, 90, np.sin)
    grid = np.arange(late[0], early[-1], 1 / 25)[:, None]
    expected = np.hstack([np.sin(grid) + np.arange(3)[::-1], np.cos(grid) + np.arange(3)[::-1]])
    np.testing.assert_allclose(read(gyroscope, accelerometer, inertial_rate=25), expected, atol=0.01)


def test_vibration_does_not_alias(tmp_path):
    times = np.arange(800) / 400
    path = write(tmp_path / "a.csv", csv_text(np.c_[times, np.cos(2 * np.pi * 100 * times)], ["time", "x"]))
    assert np.abs(read(path)[1:-1]).max() < 0.15


def test_empty_cells_are_interpolated(tmp_path):
    assert read(write(tmp_path / "a.csv", "a,b\n0,5\n,6\n4,NaN\n")).tolist() == [[0, 5], [2, 6], [4, 6]]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([csv_text(SAMPLES), csv_text(SAMPLES[:9])], "a time column each"),
        ([FORMS["seconds"], FORMS["milliseconds"]], "one clock"),
        ([FRAME.assign(t=[0, *(1e9 + TIMES[1:])]).to_csv()], "over the limit"),
        (["time,x\n2024-01-01 10:00:00,1\n8024-01-01 10:00:01,2\n"], "over the limit|is not a time"),
        ([FRAME.assign(t=[100, *(1000 + TIMES[1:])]).to_csv()], "stale timestamp"),
        ([FRAME.assign(t=np.arange(20) % 10 / 10).to_csv()], "line 12, column t: the clock jumps back"),
        ([FRAME.assign(t=np.arange(20) // 10).to_csv()], "too coarse"),
        ([FRAME.assign(t=[None, *TIMES[1:]]).to_csv()], "line 2, column t: the value is missing"),
        ([FRAME.assign(gyro_z=1.7e12).to_csv()], "is it a timestamp"),
        ([FRAME.assign(gyro_z=None).to_csv()], "has no values"),
    ],
)
def test_anything_doubtful_is_refused_with_its_cause(tmp_path, texts, message):
    with pytest.raises(InputError, match=message):
        read(*(write(tmp_path / f"{number}.csv", text) for number, text in enumerate(texts)))


def test_a_short_pause_is_counted(tmp_path):
    times = np.r_[np.arange(50), np.arange(80, 130)] / 50
    clips = data.read_clips([{"inertial": write(tmp_path / "a.csv", csv_text(np.c_[times, times], ["time", "x"]))}])
    np.testing.assert_allclose(clips.inertial[0].ravel(), np.arange(130) / 50, atol=1e-6)
    assert clips.anomalies == {"missing_samples": 30}
