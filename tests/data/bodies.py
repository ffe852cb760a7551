"""Coordinates that move as real ones do, for the tests that judge by anatomy."""

import functools

import numpy as np

from fastfusion import data, layouts


@functools.cache
def _performances():
    store = data.synthetic(subjects=2, trials=1).skeleton
    return [store[index][0] for index in range(len(store))]


def performance(number=0, layout=layouts.KINECT20, axes=3):
    """[T,V,axes] of a generated actor: metres with y up, or pixels with y down. There are 16 performances."""
    joints = dict(zip(layouts.KINECT20.joint_names, _performances()[number].swapaxes(0, 1), strict=True))
    head, chest = joints["head"], joints["shoulder_center"]
    across = joints["left_shoulder"] - joints["right_shoulder"]
    joints |= {"pelvis": joints["hip_center"], "mid_hip": joints["hip_center"], "thorax": chest, "nose": head}
    joints["neck"] = 0.7 * chest + 0.3 * head
    for side, outward in (("left", across), ("right", -across)):
        joints[f"{side}_eye"] = head + 0.1 * outward + 0.2 * (head - chest)
        joints[f"{side}_ear"] = head + 0.22 * outward + 0.1 * (head - chest)
        for name, out in (("big_toe", 0), ("small_toe", 0.15)):
            joints[f"{side}_{name}"] = joints[f"{side}_foot"] + out * outward
        joints[f"{side}_heel"] = 1.4 * joints[f"{side}_ankle"] - 0.4 * joints[f"{side}_foot"]
    points = np.stack([joints[name] for name in layout.joint_names], 1)
    return (points if axes == 3 else points[..., :2] * [200, -200] + 500).astype(np.float32)


def sensor_channels(seed=0, samples=100, channels=60):
    """Smooth, unrelated signals on two scales, as from accelerometers and gyroscopes."""
    random = np.random.default_rng(seed)
    waves = np.sin(np.arange(samples)[:, None] * random.uniform(0.05, 0.5, channels) + random.uniform(0, 6, channels))
    return (waves * np.resize([1, 1, 1, 90, 90, 90], channels)).astype(np.float32)
