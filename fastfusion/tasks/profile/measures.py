"""What is measured in a cleaned clip, and the words for a measure that is unlike the training clips'.

Saved runs hold the spread of each measure under its name, so a measure that changes needs a new name.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastfusion.data import ClipFormat

_GLIMPSES = 16  # moments of a skeleton clip, so that a long one costs no more


class Measure(NamedTuple):
    """
    Attributes:
        tolerance: see `Spread.fit`. It is in the measure's unit, so 0.3 is about 30% for a logarithm.
        complaint: the reason for giving no label, from the offsets to the training clips' mean.
        side: 1 if only a high value is harmful, and -1 if only a low one.
        signed: see `Spread`.
    """

    tolerance: float
    complaint: Callable[[np.ndarray], str]
    side: int = 0
    signed: bool = False


def of_skeleton(clip: np.ndarray, form: ClipFormat) -> dict[str, np.ndarray]:
    """The measures of the first person in [P,T,V,C]. Lengths count in body sizes."""
    layout, seen = form.body, np.flatnonzero(clip[0].any((1, 2)))
    seen = seen if seen.size else np.zeros(1, int)
    moments = (2 * np.arange(_GLIMPSES) + 1) * (len(seen) - 1) // (2 * _GLIMPSES)
    poses = clip[0, seen[[moments, np.minimum(moments + 1, len(seen) - 1)]], :, : form.axes].astype(np.float64)
    centred = poses - poses.mean(2, keepdims=True)  # [each moment and the frame after it, moments, V, axes]
    size = np.sqrt(np.square(centred).sum(-1).mean()) + 1e-9
    bones = _length(centred - centred[:, :, layout.parents]) / size
    usual_bones, usual_pose = bones.mean((0, 1)), centred.mean((0, 1)) / size
    parts = [usual_pose[list(joints)].mean(0) for joints in layout.parts]
    measures = {
        "length": np.log([clip.shape[1]]),
        "unseen": np.array([max((usual_bones[list(joints)] == 0).mean() for joints in layout.parts)]),
        "filled": _filled_share(clip[0, seen[0] : seen[-1] + 1, :, : form.axes]),
        "jitter": np.log([np.median(np.abs(bones[0] - bones[1]).mean(1)) + 0.005]),
        # A joint that was never seen lies on its parent.
        "bones": np.where(usual_bones > 0, np.log(usual_bones + 0.1), np.nan),
        "motion": np.log([np.sqrt(poses[0].var(0).sum(-1).mean()) / size + 0.002]),
    }
    if form.axes == 3:
        measures["thickness"] = np.log([np.sqrt(np.square(centred).mean((0, 1, 2)).min()) / size + 0.002])
    if layout.has_legs:
        trunk, left_arm, right_arm, left_leg, right_leg = parts
        measures["upright"] = _direction(2 * trunk - left_leg - right_leg)
        measures["sides"] = _direction(left_arm + left_leg - right_arm - right_leg)
        if form.axes == 3:  # knees, elbows and feet tell a body's front, which a mirror puts behind
            measures["depths"] = usual_pose @ _direction(np.cross(measures["upright"], measures["sides"]))
    else:
        measures["posture"] = np.concatenate([*parts, usual_pose[list(layout.centre)].mean(0)])
    return measures if form.rescale else measures | {"size": np.log([size])}


def of_sensors(clip: np.ndarray, form: ClipFormat) -> dict[str, np.ndarray]:
    """The measures of [1,T,1,C]. Each three channels count as one sensor, if their number allows."""
    samples = clip[0, :, 0].astype(np.float64)
    axes = 1 if form.inertial_channels % 3 else 3
    strength = np.sqrt(np.square(samples).mean(0).reshape(-1, axes).sum(1)) + 1e-12
    scale = strength.repeat(axes)
    steps = np.diff(samples, axis=0, prepend=samples[:1])
    swing, change = np.log([samples.std(0), np.sqrt(np.square(steps).mean(0))] + 1e-3 * scale)
    return {
        "length": np.log([len(samples)]),
        "strength": np.log(strength),
        "roughness": (change - swing).mean(keepdims=True),
        "activity": np.concatenate([swing, change]),
        "rest": samples.mean(0) / scale,
    }


def _filled_share(frames: np.ndarray) -> np.ndarray:
    """The share of moments that lie exactly between those around them, as in a gap that was interpolated or held."""
    moments = np.unique(np.linspace(0, len(frames) - 1, 2 * _GLIMPSES).astype(int))
    values = frames[moments].reshape(len(moments), -1).astype(np.float64)
    bends = np.diff(np.diff(values, axis=0) / np.diff(moments)[:, None], axis=0)
    straight = (np.abs(bends) <= 1e-6 * np.abs(values).max(0) / np.diff(moments).max(initial=1)).all(1)
    return np.array([straight.sum() / max(len(straight), 1)])


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(vectors).sum(-1))


def _direction(vector: np.ndarray) -> np.ndarray:
    return vector / (_length(vector) + 1e-9)


def _times(offset: float, more: str, less: str) -> str:
    factor = np.exp(abs(offset))
    return f"{factor:,.{int(factor < 10)}f} times {more if offset > 0 else less}"


def _odd_length(offsets: np.ndarray) -> str:
    advice = "label a long recording with a sliding window" if offsets[0] > 0 else "is it cut short?"
    return f"the clip is {_times(offsets[0], 'longer', 'shorter')} than a typical training clip; {advice}"


def _odd_strength(offsets: np.ndarray) -> str:
    sensor = np.abs(offsets).argmax()
    which = f"sensor {sensor + 1} of {len(offsets)}"
    if offsets[sensor] < np.log(1e-6):
        return f"{which} reads only zeros"
    return f"{which} reads {_times(offsets[sensor], 'more', 'less')} than in training; is it in another unit?"


def _odd_activity(offsets: np.ndarray) -> str:
    worst = np.abs(offsets).argmax()
    return (
        f"sensor channel {worst % (len(offsets) // 2) + 1} varies {_times(offsets[worst], 'more', 'less')} than in "
        "training; is it noise, or are the channels in other units or another order?"
    )


# Of several complaints the first is given, so a cause comes before what it also upsets.
MEASURES = {
    "length": Measure(0.3, _odd_length),
    "unseen": Measure(0.17, lambda _: "most joints of a limb or another part of the body are never seen", side=1),
    "jitter": Measure(0.3, lambda _: "the joints jitter far more than in training; is it noise?", side=1),
    "thickness": Measure(0.5, lambda _: "the body is flat, unlike in training; is an axis missing?", side=-1),
    "bones": Measure(0.25, lambda _: "the body's proportions are unlike training's; are the joints in another order?"),
    "upright": Measure(0.2, lambda _: "the body does not stand as in training; does another axis point up?"),
    "sides": Measure(0.3, lambda _: "the body faces another way than in training; are left and right swapped?"),
    "depths": Measure(0.02, lambda _: "the body's front is at its back; is an axis reversed?", signed=True),
    "posture": Measure(0.3, lambda _: "the joints lie in other directions than in training; are the axes the same?"),
    "motion": Measure(0.3, lambda _: "the body moves far less than in the training clips", side=-1),
    "filled": Measure(0.14, lambda _: "most of the clip is a gap, or repeats one frame", side=1),
    "size": Measure(0.1, lambda offsets: f"the body is {_times(offsets[0], 'larger', 'smaller')} than in training"),
    "strength": Measure(0.2, _odd_strength),
    "roughness": Measure(0.2, lambda _: "the sensor values are far rougher than in training; is it noise?", side=1),
    "activity": Measure(0.35, _odd_activity),
    "rest": Measure(0.25, lambda _: "the sensor points another way than in training; are its axes the same?"),
}
OF_MODALITY = {"skeleton": of_skeleton, "inertial": of_sensors}
