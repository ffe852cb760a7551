import numpy as np
import pytest
import torch

from fastfusion import layouts
from fastfusion.data import ClipFormat, Clips, ClipStore, Source, Video
from fastfusion.data.sampling import video as video_sampler
from fastfusion.data.sampling.frame_cache import BoundedCache
from fastfusion.data.sampling.multimodal import MultimodalSampler
from fastfusion.data.sampling.settings import InertialWindows, MultimodalSampling, SkeletonWindows, VideoSampling
from fastfusion.errors import InputError
from tests.videos import counting_frames, frame_numbers, write_video

MODALITIES = ("rgb", "skeleton", "inertial")
HAS = np.array([[1, 1, 1], [0, 1, 1], [1, 0, 1], [0, 0, 1], [1, 1, 0]], bool)
LENGTHS = {"rgb": 48, "skeleton": 80, "inertial": 200}


@pytest.fixture
def clips(tmp_path):
    """Each modality's values count its frames."""
    video = Video(Source(write_video(tmp_path / "clip.avi", counting_frames(48))))
    skeleton = np.broadcast_to(np.arange(1, 81, dtype=np.float32)[:, None, None], (1, 80, 17, 2))
    inertial = np.arange(200, dtype=np.float32).reshape(1, 200, 1, 1)
    videos, skeletons, sensors = (
        [x if has else None for has in column] for x, column in zip((video, skeleton, inertial), HAS.T, strict=True)
    )
    form = ClipFormat(layouts.COCO17, "xy", inertial_channels=1)
    return Clips(list("abcde"), form, ClipStore.from_arrays(skeletons), ClipStore.from_arrays(sensors), videos)


def sampler(clips, device="cpu", cache=None, flip=0.0, dropout=0.0, trim=0.0):
    windows = SkeletonWindows(window=3, rotation=0.0), InertialWindows(window=5), VideoSampling(size=35, flip=flip)
    sampling = MultimodalSampling(4, dropout, trim, *windows)
    return MultimodalSampler(clips, MODALITIES, sampling, statistics=([0.0], [1.0]), device=device, cache=cache)


def centres(inputs):
    """The relative time of each step of the first clip, by modality."""
    numbers = {
        "rgb": frame_numbers(255 * inputs["rgb"][0].movedim(1, -1).cpu()),
        "skeleton": inputs["skeleton"][0, :, 0, 1, 0, 0].cpu().numpy(),
        "inertial": inputs["inertial"][0, :, 2, 0].cpu().numpy(),
    }
    return {modality: numbers[modality] / LENGTHS[modality] for modality in MODALITIES}


def test_evaluation_cuts_every_modality_at_the_centres_of_the_steps(clips, device):
    for times in centres(sampler(clips, device)([0]).inputs).values():
        assert times.tolist() == [1 / 8, 3 / 8, 5 / 8, 7 / 8]


def test_without_jitter_training_cuts_at_the_centres_of_the_steps(clips):
    sampling = MultimodalSampling(4, inertial=InertialWindows(window=1), jitter=False)
    sample = MultimodalSampler(clips, ["inertial"], sampling, statistics=([0.0], [1.0]))
    assert sample([0], (0, 1, 0)).inputs["inertial"].flatten().tolist() == [25, 75, 125, 175]


def test_the_overview_is_trimmed_and_scaled_with_the_windows(clips, device):
    sampling = MultimodalSampling(4, trim=0.3, inertial=InertialWindows(window=1, scale=0.5, overview=8))
    sample = MultimodalSampler(clips, ["inertial"], sampling, statistics=([0.0], [1.0]), device=device)
    assert sample([0]).inputs["inertial"][0, :, 1:].flatten().tolist() == [(2 * i + 1) * 200 // 64 for i in range(32)]
    drawn = torch.cat([sample([0], (0, epoch, 0)).inputs["inertial"][..., 0].cpu() for epoch in range(24)])
    centre, overview = drawn[..., 0], drawn[..., 1:]
    assert len(overview[:, 0, 0].unique()) > 2
    assert (centre[:, 1:] >= overview[:, :-1, -1]).all()
    assert (centre[:, :-1] <= overview[:, 1:, 0]).all()


@pytest.mark.parametrize("trim", [0.0, 0.3])
def test_training_jitters_all_modalities_together(clips, device, trim):
    draws = [centres(sampler(clips, device, trim=trim)([0], (0, epoch, 0)).inputs) for epoch in range(6)]
    assert len({tuple(times["rgb"]) for times in draws}) > 3
    assert all((times["inertial"] * 4).astype(int).tolist() == [0, 1, 2, 3] for times in draws) == (trim == 0)
    for times in draws:
        np.testing.assert_allclose(times["skeleton"], times["inertial"], atol=1 / 80)
        np.testing.assert_allclose(times["rgb"], times["inertial"], atol=1 / 24 + 1 / 200)


@pytest.mark.parametrize(("indices", "rows"), [([0, 1, 2, 3, 4], [0, 2, 4, 1]), ([1, 3, 4], [2]), ([1, 3], None)])
def test_only_clips_with_video_get_frames(clips, indices, rows):
    batch = sampler(clips)(indices)
    assert batch.mask.tolist() == HAS[indices].tolist()
    assert (batch.rows["rgb"].tolist() if batch.rows else None) == rows
    assert len(batch.inputs.get("rgb", ())) == len(rows or ())


def test_a_clips_randomness_depends_on_its_position_alone(clips):
    draw = sampler(clips, flip=0.5)
    whole, tail = draw([0, 0, 0, 0], (1, 2, 10)), draw([0, 0], (1, 2, 12))
    torch.testing.assert_close({name: x[2:] for name, x in whole.inputs.items()}, tail.inputs, rtol=0, atol=0)
    assert not torch.equal(whole.inputs["rgb"][0], whole.inputs["rgb"][1])


def test_crops_move_and_flips_mirror(clips, device):
    plain, flipped = (sampler(clips, device, flip=flip)([0] * 32, (0, 0, 0)).inputs["rgb"] for flip in (0.0, 1.0))
    assert plain.shape == (32, 4, 3, 35, 35)
    assert torch.equal(flipped, plain.flip(-1))
    for corners in (plain[:, 0, 1, 17, 0], plain[:, 0, 2, 0, 17]):  # the left edge's green, the top edge's blue
        assert corners.max() - corners.min() > 0.06
    assert torch.equal(*(sampler(clips, device, flip=flip)([0]).inputs["rgb"] for flip in (0.0, 1.0)))


def test_dropout_drops_at_its_rate_but_never_a_clips_last_modality(clips):
    draw, indices = sampler(clips, dropout=0.5), np.arange(2000) % 5
    mask = draw.fetch(indices, (0, 0, 0), skip=MODALITIES)["mask"].numpy()
    assert mask.any(1).all()
    assert not (mask & ~HAS[indices]).any()
    np.testing.assert_allclose(mask[indices == 0].mean(0), 0.5 + 0.5**3 / 3, atol=0.07)
    assert draw([0, 1]).mask.tolist() == HAS[:2].tolist()


def test_a_video_is_decoded_once_until_it_changes(clips, tmp_path, monkeypatch):
    decoded, read = [], video_sampler.read_video
    monkeypatch.setattr(video_sampler, "read_video", lambda *arguments: decoded.append(1) or read(*arguments))

    def first_frames():
        return sampler(clips, cache=BoundedCache(tmp_path / "cache", 10**6))([0]).inputs["rgb"]

    before = first_frames()
    assert torch.equal(first_frames(), before)
    assert len(decoded) == 1
    assert torch.equal(sampler(clips, cache=BoundedCache(tmp_path, 0))([0]).inputs["rgb"], before)
    write_video(tmp_path / "clip.avi", counting_frames(24))
    assert not torch.equal(first_frames(), before)


def test_a_damaged_video_never_becomes_black_frames(clips, tmp_path):
    (tmp_path / "clip.avi").write_bytes(b"RIFF")
    assert sorted(sampler(clips).video.find_damaged()) == [0, 2, 4]
    with pytest.raises(InputError, match=r"clip\.avi"):
        sampler(clips)([0, 1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: VideoSampling(choices=2),
        lambda: VideoSampling(size=10**6),
        lambda: SkeletonWindows(frames=12),
        lambda: InertialWindows(stride=0),
        lambda: MultimodalSampling(dropout=2),
    ],
)
def test_impossible_settings_are_refused(make):
    with pytest.raises(InputError):
        make()
