"""Samplers go to a DataLoader's workers by pickling, and hold addresses that must not."""

import copy
import gc
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

from fastfusion import data


def draws(sampler):
    indices, key = [3, 0, 5], (1, 2, 3)
    if isinstance(sampler, data.SkeletonSampler):
        return sampler(indices, key)
    return sampler.windows(indices, np.full((3, 2), 0.5, np.float32), 8, key=key)


def skeletons(clips):
    return data.SkeletonSampler(clips, data.Sampling(frames=6, rotation=0.3, mirror=0.5, stream="bone"))


def sensors(clips):
    return data.InertialSampler(clips, *clips.inertial.channel_statistics([0, 1]), noise=0.1)


@pytest.mark.parametrize("make", [skeletons, sensors])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda sampler: pickle.loads(ForkingPickler.dumps(sampler))])
def test_a_copy_draws_the_same_and_so_does_the_original(make, duplicate, clips):
    sampler = make(data.load(clips))
    expected, other = draws(sampler), duplicate(sampler)
    assert torch.equal(draws(sampler), expected)
    del sampler
    gc.collect()
    assert torch.equal(draws(other), expected)
