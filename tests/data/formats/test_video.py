import struct
import zipfile

import numpy as np
import pytest

from fastfusion.data import Source, Video
from fastfusion.data.formats.video import opencv, read_video
from fastfusion.errors import InputError
from tests.data.files import write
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


def element(name, content, length=None):
    return bytes.fromhex(name) + (1 << 56 | (len(content) if length is None else length)).to_bytes(8) + content


def matroska(times, duration):
    """Motion JPEG that claims 25 frames a second, with its frames at `times` in milliseconds."""
    track = [("d7", b"\1"), ("83", b"\1"), ("86", b"V_MJPEG"), ("23e383", (40_000_000).to_bytes(4))]
    track.append(("e0", element("b0", b"\x40") + element("ba", b"\x30")))
    body = element("1549a966", element("2ad7b1", (10**6).to_bytes(3)) + element("4489", struct.pack(">d", duration)))
    body += element("1654ae6b", element("ae", b"".join(element(*part) for part in track)))
    for time, frame in zip(times, counting_frames(len(times)), strict=True):
        jpeg = opencv().imencode(".jpg", frame[..., ::-1])[1].tobytes()
        body += element("1f43b675", element("e7", int(time).to_bytes(4)) + element("a3", b"\x81\0\0\x80" + jpeg))
    return element("1a45dfa3", element("4282", b"matroska")) + element("18538067", body)


TIMES = {
    "slows down": np.r_[0:800:40, 800:4000:160],
    "speeds up": np.r_[0:3200:160, 3200:4000:40],
    "ends long before its sound": np.r_[0:1600:40],
}


@pytest.mark.parametrize("times", TIMES.values(), ids=TIMES)
def test_a_variable_rate_is_no_damage(tmp_path, times):
    source = Source(write(tmp_path / "a.mkv", matroska(times, 4000)))
    assert frame_numbers(read_video(Video(source), 40, 24)).tolist() == list(range(40))
    for first in (3, 20, 35):
        span = Video(source, first / 40, (first + 4) / 40)
        assert frame_numbers(read_video(span, 4, 24)).tolist() == list(range(first, first + 4))


@pytest.mark.parametrize(
    "damage",
    [lambda b, n: b[:n], lambda b, n: b[:n] + bytes(len(b) - n), lambda b, n: b[:n] + bytes(9999) + b[n + 9999 :]],
)
def test_damage_to_a_variable_rate_video_is_still_named(tmp_path, damage):
    content = matroska(TIMES["slows down"], 4000)
    with pytest.raises(InputError, match=r"a\.mkv: .*damaged"):
        read_video(Video(Source(write(tmp_path / "a.mkv", damage(content, len(content) // 2)))), 4, 24)


def test_an_mp4_whose_start_is_trimmed_away_is_no_damage(tmp_path):
    content = bytearray(write_video(tmp_path / "a.mp4", counting_frames(45), "mp4v").read_bytes())
    movie, media, edit = (content.rindex(box) for box in (b"mvhd", b"mdhd", b"elst"))
    second, media_second = (struct.unpack_from(">I", content, box + 16)[0] for box in (movie, media))
    struct.pack_into(">I", content, movie + 20, 2 * second)
    struct.pack_into(">II", content, edit + 12, 2 * second, media_second)
    source = Source(write(tmp_path / "trimmed.mp4", bytes(content)))
    np.testing.assert_allclose(frame_numbers(read_video(Video(source), 3, 24)), [20, 30, 40], atol=1)
