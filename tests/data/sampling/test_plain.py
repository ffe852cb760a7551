import numpy as np
import pytest

from fastfusion import data, layouts
from fastfusion.data import ClipStore, Sampling, SkeletonSampler, window_times
from fastfusion.data.sampling import plain
from fastfusion.data.sampling.settings import InertialWindows
from tests.data.sampling.test_skeleton import EVERY_CLIP, ragged


def assert_gives(batch, function, store, form, **settings):
    found = np.stack([function(store[clip], form, **settings) for clip in range(len(batch))])
    np.testing.assert_allclose(found, batch.numpy(), atol=2e-5, rtol=0, strict=True)


@pytest.mark.parametrize(("frame_sampling", "views"), [("bins", 1), ("crop", 1), ("random", 1), ("bins", 3)])
@pytest.mark.parametrize("stream", data.STREAMS)
def test_frames_are_the_skeleton_samplers(stream, frame_sampling, views):
    for clips, normalise, frames in [(ragged(), "centre", 48), (ragged(layouts.COCO17, "xyc", 3), "range", 7)]:
        settings = {"frames": frames, "stream": stream, "frame_sampling": frame_sampling, "normalise": normalise}
        sampler = SkeletonSampler(clips, Sampling(**settings))
        batch = sampler.views(EVERY_CLIP, views) if views > 1 else sampler(EVERY_CLIP)
        assert_gives(batch, plain.skeleton_frames, clips.skeleton, clips.format, views=views, **settings)


@pytest.mark.parametrize("stream", data.STREAMS)
def test_windows_are_the_skeleton_samplers(stream):
    clips, settings = ragged(layouts.COCO17, "xyc", 3), {"stream": stream, "normalise": "range"}
    batch = SkeletonSampler(clips, Sampling(**settings)).windows(EVERY_CLIP, window_times(len(EVERY_CLIP), 3), 6, 2)
    assert_gives(
        batch, plain.skeleton_in_windows, clips.skeleton, clips.format, steps=3, window=6, stride=2, **settings
    )


@pytest.mark.parametrize("steps", [1, 3, 7, 8, 11, 25])
@pytest.mark.parametrize("overview", [0, 12])
def test_windows_are_the_inertial_samplers_at_every_length(steps, overview):
    store = ClipStore.from_arrays(np.arange(length)[None, :, None, None] for length in range(1, 300))
    clips = data.Clips([""] * len(store), data.ClipFormat(inertial_channels=1), None, store, None)
    windows = {"window": 4, "stride": 3, "overview": overview}
    sampling = data.MultimodalSampling(steps, inertial=InertialWindows(**windows))
    sampler = data.MultimodalSampler(clips, ["inertial"], sampling, statistics=([1.0], [2.0]))
    batch = sampler(range(len(store))).inputs["inertial"]
    settings = {"steps": steps, **windows, "mean": [1.0], "deviation": [2.0]}
    assert_gives(batch, plain.inertial_in_windows, store, clips.format, **settings)
