import numpy as np
import pytest

from fastfusion import data, layouts
from fastfusion.data import ClipStore, MultimodalSampler, MultimodalSampling, Sampling, SkeletonSampler
from fastfusion.data.sampling.settings import InertialWindows, SkeletonWindows
from fastfusion.data.sampling.steps import inertial_windows, skeleton_input, skeleton_windows
from tests.data.sampling.deployer import follow
from tests.data.sampling.test_skeleton import EVERY_CLIP, ragged


def assert_steps_give(batch, sentences, store, **facts):
    sentences = list(sentences)
    plain = [follow(sentences, store[clip], **facts) for clip in range(len(batch))]
    np.testing.assert_allclose(np.stack(plain), batch.numpy(), atol=2e-5, rtol=0, strict=True)


@pytest.mark.parametrize(("frame_sampling", "views"), [("bins", 1), ("crop", 1), ("random", 1), ("bins", 3)])
@pytest.mark.parametrize("stream", data.STREAMS)
def test_the_described_steps_are_what_the_skeleton_sampler_does(stream, frame_sampling, views):
    for clips, normalise, frames in [(ragged(), "centre", 48), (ragged(layouts.COCO17, "xyc", 3), "range", 7)]:
        sampling = Sampling(frames, stream, frame_sampling, normalise=normalise)
        sampler = SkeletonSampler(clips, sampling)
        batch = sampler.views(EVERY_CLIP, views) if views > 1 else sampler(EVERY_CLIP)
        assert_steps_give(batch, skeleton_input(clips.format, sampling, views), clips.skeleton, axes=clips.format.axes)


def test_an_axis_without_a_range():
    flat = np.random.default_rng(0).normal(size=(1, 5, 25, 3)) * [1, 1, 0]
    clips = data.Clips([""], data.ClipFormat(layouts.NTU25), ClipStore.from_arrays([flat]), None, None)
    sampling = Sampling(4, normalise="range")
    assert_steps_give(SkeletonSampler(clips, sampling)([0]), skeleton_input(clips.format, sampling), clips.skeleton)


@pytest.mark.parametrize(("steps", "overview"), [(3, 0), (8, 16)])
def test_the_described_steps_are_what_the_multimodal_sampler_does(steps, overview):
    clips = data.synthetic(2, 1)
    skeleton = SkeletonWindows(stream="bone_motion", window=6, stride=2)
    inertial = InertialWindows(window=9, stride=3, overview=overview)
    statistics = [row.tolist() for row in clips.inertial.channel_statistics(range(16))]
    sampling = MultimodalSampling(steps, skeleton=skeleton, inertial=inertial)
    inputs = MultimodalSampler(clips, clips.modalities, sampling, statistics=statistics)(range(16)).inputs
    assert_steps_give(inputs["skeleton"], skeleton_windows(clips.format, skeleton), clips.skeleton, steps=steps)
    assert_steps_give(inputs["inertial"], inertial_windows(inertial, *statistics), clips.inertial, steps=steps)
