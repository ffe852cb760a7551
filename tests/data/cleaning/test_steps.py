import json
from pathlib import Path

import numpy as np
import pytest

from fastfusion import data, layouts
from fastfusion.data import ClipFormat
from fastfusion.data.cleaning.skeleton import skeleton_steps
from fastfusion.errors import InputError
from tests.data.files import class_folders, column_names, csv_text, person, write

AS_RECORDED = ClipFormat(layouts.COCO17, "xyc", persons=2)


def cleaned(clip, clip_format=AS_RECORDED):
    return data.read_clips([clip], clip_format).skeleton[0]


@pytest.mark.parametrize(
    "marker",
    [(np.nan,) * 3, (np.nan, 5, 0.9), (np.inf, 5, 0.9), (0, 0, 0), (0, 0, 0.9), (-1, -1, 0.9), (7, 9, 0.01)],
    ids=str,
)
def test_every_kind_of_missing_joint_is_interpolated_and_counted(tmp_path, marker):
    clip = person(channels="xyc")
    expected = clip.copy()
    clip[2, 9] = clip[0, 0] = clip[:, 15] = marker
    expected[2, 9] = (expected[1, 9] + expected[3, 9]) / 2
    expected[0, 0], expected[:, 15] = expected[1, 0], expected[:, 13]  # held at an end; never seen, so at its parent
    expected[2, 9, 2] = expected[0, 0, 2] = expected[:, 15, 2] = 0
    np.testing.assert_array_equal(cleaned(clip)[0], expected)

    path = write(tmp_path / "a.csv", csv_text(clip, column_names(17, ("x", "y", "conf"))).replace("nan", ""))
    np.testing.assert_array_equal(cleaned(path)[0], expected)
    assert data.load(path).anomalies == {"missing_joints": 8}


def test_a_root_that_is_never_seen_sits_among_the_others():
    clip = person(frames=1, channels="xyc")
    clip[0, 0] = np.nan
    np.testing.assert_allclose(cleaned(clip)[0, 0, 0, :2], clip[0, 1:, :2].mean(0))


def test_the_origin_of_centred_data_is_not_missing():
    clip = person(layout=layouts.KINECT20, channels="xyz") / 256
    centred, from_camera = clip - clip[:, :1], clip - clip[:, :1] + [0, 0, 2.5]
    from_camera[2, 0] = 0
    assert np.array_equal(cleaned(centred, ClipFormat(layouts.KINECT20))[0], centred)
    assert cleaned(from_camera, ClipFormat(layouts.KINECT20))[0, 2, 0].tolist() == [0, 0, 2.5]


def test_padding_goes_gaps_are_filled_and_an_absent_partner_stays_zero():
    clip = np.stack([person(1, 8, channels="xyc"), person(2, 8, channels="xyc"), np.zeros((8, 17, 3))])
    clip[:, 2], clip[:, 6:], clip[1, 4] = np.nan, 0, np.nan
    result = cleaned(clip)
    assert result.any((2, 3)).tolist() == [[1, 1, 1, 1, 1, 1], [1, 1, 0, 1, 0, 1]]
    np.testing.assert_allclose(result[0, 2, :, :2], clip[0, [1, 3], :, :2].mean(0))


def test_a_skipped_frame_number_equals_an_empty_frame(tmp_path):
    clip = person(channels="xyc")
    rows = [[frame, *clip[frame].ravel()] for frame in (0, 1, 3, 4, 5)]
    clip[2] = np.nan
    assert np.array_equal(
        cleaned(write(tmp_path / "a.csv", csv_text(rows, ["frame", *column_names(17, "xyc")]))), cleaned(clip)
    )


def test_units_and_the_direction_of_y_do_not_matter():
    pixels = person(channels="xyz")
    views = [pixels, pixels / 200, pixels * 5 + 300, pixels * [1, -1, 1], pixels.astype(np.float16)]
    first, *others = (data.SkeletonSampler(data.read_clips([view]))([0]) for view in views)
    assert first[0, 1, :, 0].mean() > 0.3 > 0 > first[0, 1, :, 15].mean() - 0.3  # the nose is above the hips
    for other in others:
        np.testing.assert_allclose(other, first, atol=1e-5)


def test_image_size_restores_mediapipes_proportions():
    pixels = person(layout=layouts.MEDIAPIPE33, channels="xyzc")
    restored = data.read_clips([pixels / [1920, 1080, 1920, 1]], image_size=[1920, 1080])
    np.testing.assert_allclose(restored.skeleton[0], data.read_clips([pixels]).skeleton[0], atol=1e-5)


@pytest.mark.parametrize("scales", [(1, 1, 1), (1, 1, 100), (0.001, 0.001, 1)], ids=["pixels", "percent", "shares"])
def test_a_third_channel_that_could_be_either_is_never_guessed(tmp_path, scales):
    write(tmp_path / "a" / "0.npy", person(channels="xyc") * scales)
    with pytest.raises(InputError, match="depth or confidence"):
        data.load(tmp_path)
    assert data.load(tmp_path, channels="xyc").format.axes == 2


def test_arrays_in_the_models_own_order_are_not_taken_for_three_persons():
    with pytest.raises(InputError, match="3 axes"):
        data.read_clips([np.ones((3, 9, 25, 2))])


def test_prediction_repeats_the_training_preprocessing(tmp_path):
    for path in class_folders(tmp_path, channels="xyzc").glob("*/*.npy"):
        write(path, np.load(path) / [640, 480, 640, 1])
    dataset = data.load(tmp_path, channels="xyc", image_size=[4, 3], min_confidence=0.6)
    saved = ClipFormat.from_dict(json.loads(json.dumps(dataset.format.to_dict())))
    path = tmp_path / "wave" / "clip3.npy"
    assert saved == dataset.format
    for clip in (path, str(path), np.load(path), np.load(path).tolist(), data.read_recording(path, saved)):
        assert np.array_equal(cleaned(clip, saved), dataset.skeleton[dataset.names.index("wave/clip3")])


@pytest.mark.parametrize(
    ("clip", "error", "message"),
    [
        (np.zeros((4, 17, 3)), data.NoBodyError, "no body"),
        (person(), InputError, "has the channels 2, but xyc are needed"),
        (np.ones((4, 25, 3)), InputError, "has 25 joints"),
        (person(channels="xyz"), InputError, "must be confidence, from 0 to 1"),
        (np.stack([person(frames=9, channels="xyc")], 1), InputError, "persons must come first"),
        ({"inertial": np.ones((4, 6))}, InputError, "6 sensor channels, but 0"),
        ({"depth": "a.npy"}, InputError, "must be one of skeleton, inertial, rgb"),
    ],
)
def test_clips_that_do_not_fit_the_format_are_refused(clip, error, message):
    with pytest.raises(error, match=message):
        cleaned(clip)


def test_other_data_is_held_to_a_given_format(tmp_path):
    class_folders(tmp_path, channels="xyc")
    assert data.load(tmp_path, format=AS_RECORDED).format == AS_RECORDED
    with pytest.raises(InputError, match="has 17 joints"):
        data.load(tmp_path, format=ClipFormat(layouts.NTU25))


def test_a_stray_negative_score_does_not_make_a_depth():
    clip = person(channels="xyc")
    clip[0, 0, 2] = -0.002
    with pytest.raises(InputError, match="depth or confidence"):
        data.read_clips([clip])


def test_percentages_become_shares():
    clip = person(channels="xyc")
    clip[2, 3, 2] = 0.02
    shares, percent = (data.read_clips([clip * [1, 1, full]], channels="xyc") for full in (1, 100))
    assert np.array_equal(percent.skeleton[0], shares.skeleton[0]) and percent.anomalies == {"missing_joints": 1}


def test_depth_does_not_rescue_a_joint_at_the_images_corner():
    clip = person(channels="xyzc")
    clip[2, 3, :2] = 0
    assert data.read_clips([clip]).anomalies == {"missing_joints": 1}


def test_clips_unlike_the_training_data_are_refused_mended_or_reported():
    pixels = person(channels="xyz")
    trained = data.read_clips([pixels]).format
    with pytest.raises(InputError, match="must be depth"):
        cleaned(person(channels="xyc"), trained)
    assert data.read_clips([person(channels="xyc")], channels="xyz").format.axes == 3  # the user insists
    assert "1 clips show the body upside down" in data.read_clips([pixels * [1, -1, 1]], trained).notes[0]
    with pytest.raises(InputError, match="image_size does not apply"):
        data.read_clips([pixels], image_size=[640, 480])
    in_millimetres = data.read_clips([pixels * [5, -5, 5]], ClipFormat(layouts.COCO17))
    assert in_millimetres.anomalies == {"clips_not_in_metres": 1} and np.abs(in_millimetres.skeleton[0]).max() < 3


def test_the_actor_leads_whatever_the_arrays_order():
    actor, bystander = person(1), np.repeat(person(2, 1), 6, 0) / 3 + 900
    assert np.array_equal(
        data.read_clips([np.stack([bystander, actor])]).skeleton[0][:1], data.read_clips([actor]).skeleton[0]
    )


def test_a_span_of_a_video_is_kept():
    video = data.Video(data.Source(Path(__file__)), 0.25, 0.5)
    assert data.read_clips([{"rgb": video}]).videos == [video]


@pytest.mark.parametrize(("full", "threshold"), [(1, "below 0.1."), (100, "below 10.")])
def test_the_notes_give_confidence_in_the_files_own_unit(full, threshold):
    clip = person(channels="xyc")
    clips = data.read_clips([clip * [1, 1, full]], channels="xyc")
    notes = " ".join(step.describe() for step in skeleton_steps(clips.format))
    assert threshold in notes and ("divide it by 100" in notes) == (full == 100)
    np.testing.assert_array_equal(clips.skeleton[0][0, ..., 2], clip[..., 2])
