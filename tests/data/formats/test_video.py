import zipfile

import numpy as np
import pytest

from fastfusion.data import Source, Video
from fastfusion.data.formats.video import read_video
from fastfusion.errors import InputError
from tests.videos import counting_frames, frame_numbers, write_video


@pytest.fixture
def file(tmp_path):
    return write_video(tmp_path / "clip.avi", counting_frames(40))


def test_takes_the_middle_frame_of_each_part_as_a_central_rgb_square(file):
    frames = read_video(Video(Source(file)), 4, 24)
    assert frames.shape == (4, 24, 24, 3)
    assert frame_numbers(frames).tolist() == [5, 15, 25, 35]
    # Columns 8 to 55 of 64 remain, and all rows.
    np.testing.assert_allclose(frames[0, 12, [0, -1], 1], [34, 221], atol=8)
    np.testing.assert_allclose(frames[0, [0, -1], 12, 2], [3, 252], atol=10)


def test_a_span_of_a_recording(file):
    assert frame_numbers(read_video(Video(Source(file), 0.5, 0.75), 5, 24)).tolist() == [21, 23, 25, 27, 29]
    assert frame_numbers(read_video(Video(Source(file), 0.999, 1.0), 2, 24)).tolist() == [39, 39]


def test_a_short_video_repeats_frames(tmp_path):
    file = write_video(tmp_path / "short.avi", counting_frames(2))
    assert frame_numbers(read_video(Video(Source(file)), 4, 24)).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("name", ["clip 1 é.AVI", "take%02d.avi", "12:30.avi"])
def test_names_are_only_names(file, name, monkeypatch):
    expected = read_video(Video(Source(file)), 3, 24)
    monkeypatch.chdir(file.parent)
    renamed = file.rename(name)
    with zipfile.ZipFile("clips.zip", "w") as archive:
        archive.write(renamed)
    for source in (Source(renamed), Source(file.with_name("clips.zip"), name)):
        np.testing.assert_array_equal(read_video(Video(source), 3, 24), expected)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b"not a video" * 99, lambda b: b[: len(b) // 2], lambda b: b[:5800]]
)
def test_a_damaged_video_is_named_and_nothing_else_is_printed(file, damage, capfd):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=r"clip\.avi"):
        read_video(Video(Source(file)), 4, 24)
    assert capfd.readouterr().err == ""


def test_a_header_that_overstates_the_length_a_little_is_corrected(file):
    content = file.read_bytes()
    last = content.rindex(b"\xff\xd8")  # the start of the last JPEG frame, after its chunk's header
    file.write_bytes(content[: last - 8])
    assert frame_numbers(read_video(Video(Source(file)), 39, 24)).tolist() == list(range(39))


def test_utd_mhads_original_and_reencoded_videos_agree(real_data):
    folder = real_data / "utd-mhad"
    sources = Source(folder / "a1_s1_t1_color.avi"), Source(folder / "RGB_actions_1_to_5.zip", "RGB/a1_s1_t1_color.mp4")
    original, reencoded = (read_video(Video(source), 8, 64).astype(float) for source in sources)
    assert original.std() > 20
    assert np.abs(original - reencoded).mean() < 4
