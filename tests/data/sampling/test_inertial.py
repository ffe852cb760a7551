import numpy as np
import pytest
import torch

from fastfusion import data
from fastfusion.errors import InputError
from tests.data.sampling import plain_sampler


def sensors(channels=6):
    random = np.random.default_rng(0)
    arrays = [{"inertial": random.normal(2, 3, (samples, channels))} for samples in (1, 30, 177, 326)]
    return data.read_clips([*arrays, {"skeleton": random.normal(size=(3, 20, 3))}])


@pytest.mark.parametrize("key", [None, (4, 1, 9)], ids=["evaluation", "training"])
@pytest.mark.parametrize(("channels", "rotation", "window", "stride"), [(6, 0.5, 100, 1), (4, 0.0, 7, 5)])
def test_matches_the_plain_arithmetic(device, poisoned, key, channels, rotation, window, stride):
    clips, amounts = sensors(channels), {"rotation": rotation, "scale": 0.2, "noise": 0.1}
    mean, std = clips.inertial.channel_statistics([1, 2])
    times = data.window_times(5, 8, key, device=device)
    sampler = data.InertialSampler(clips, mean, std, device=device, **amounts)
    batch = sampler.windows(range(5), times, window, stride, key).cpu()
    for clip in range(4):
        samples, own_key = clips.inertial[clip][0, :, 0], key and (*key[:2], key[2] + clip)
        frames = plain_sampler.window_frames(times[clip].cpu().numpy(), len(samples), window, stride)
        expected = plain_sampler.inertial(samples, frames, mean, std, own_key, **amounts)
        np.testing.assert_allclose(batch[clip], expected, atol=1e-5, rtol=0)
    assert not batch[4].any()


def test_windows_repeat_the_edges_whatever_the_times():
    sampler = data.InertialSampler(data.read_clips([{"inertial": np.arange(10.0)[:, None]}]), [0], [1])
    windows = sampler.windows([0], np.array([[0.0, 0.55, 1.0, -7.0, np.nan, np.inf]]), window=5)[0, ..., 0].tolist()
    start, end = [0, 0, 0, 1, 2], [7, 8, 9, 9, 9]
    assert windows == [start, [3, 4, 5, 6, 7], end, start, start, end]


def test_statistics_come_from_the_given_clips_alone():
    clips = data.read_clips([{"inertial": np.array(rows)} for rows in ([[1.0, 5]], [[3.0, 5]], [[100.0, 7]])])
    mean, std = clips.inertial.channel_statistics([0, 1])
    assert (mean.tolist(), std.tolist()) == ([2, 5], [1, 1])


def test_rotation_needs_triples():
    with pytest.raises(InputError, match="triples"):
        data.InertialSampler(sensors(4), np.zeros(4), np.ones(4), rotation=0.1)


def test_times_fall_one_in_each_bin(device):
    assert data.window_times(1, 4, device=device).tolist() == [[0.125, 0.375, 0.625, 0.875]]
    times = data.window_times(4000, 8, (0, 1, 2), device=device).cpu()
    assert torch.equal(times, data.window_times(4000, 8, (0, 1, 2)))
    offsets = times * 8 - torch.arange(8)
    assert offsets.min() >= 0 and offsets.max() <= 1 and times.max() < 1
    np.testing.assert_allclose(offsets[7], plain_sampler.Draws(0, 1, 9).uniform("time", 8), atol=1e-6)


def test_uniform_draws_are_uniform_and_unrelated(device):
    draws = data.uniform(20_000, 3, (0, 0, 0), device=device).cpu()
    others = [data.uniform(20_000, 1, key) for key in [(1, 0, 0), (0, 1, 0), (0, 0, 1)]]
    columns = torch.cat([draws, *others, data.window_times(20_000, 1, (0, 0, 0))], 1)
    assert (torch.corrcoef(columns.T) - torch.eye(7)).abs().max() < 0.03
    assert (torch.histc(draws, 10, 0, 1) / 6000 - 1).abs().max() < 0.05
