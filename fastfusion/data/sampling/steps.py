"""What the samplers do to a stored clip in evaluation, as steps in NumPy that describe themselves.

The extension does the same to whole batches in one launch, and tests hold the two together. Between the steps, a
skeleton is [..., P,T,V,C] with NaN for an absent person.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fastfusion.data.cleaning.steps import Step
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.sampling.settings import InertialWindows, Sampling, SkeletonWindows


class InputStep(NamedTuple):
    description: str
    apply: Callable[[np.ndarray], np.ndarray]

    def describe(self) -> str:
        return self.description


def numbered(steps: Iterable[Step | InputStep]) -> str:
    return "\n".join(f"{number}. {step.describe()}" for number, step in enumerate(steps, start=1))


def skeleton_input(form: ClipFormat, sampling: Sampling, views: int = 1) -> list[InputStep]:
    """As `SkeletonSampler` without a key, or its `views`."""
    return _around(_frames(sampling, views), form, sampling, "view, " * (views > 1))


def skeleton_windows(form: ClipFormat, sampling: SkeletonWindows, steps: int) -> list[InputStep]:
    return _around(_windows(sampling, steps, "frames"), form, sampling, "step, ")


def inertial_windows(
    sampling: InertialWindows, steps: int, mean: Sequence[float], deviation: Sequence[float]
) -> list[InputStep]:
    return [
        InputStep(f"Subtract {mean} from the channels, and divide by {deviation}.", lambda x: (x - mean) / deviation),
        _windows(sampling, steps, "samples"),
        InputStep("Arrange the result as [batch, step, sample, channel].", lambda x: np.asarray(x[:, 0, :, 0], "f4")),
    ]


def _around(choice_of_frames: InputStep, form: ClipFormat, sampling: Sampling, outer_axis: str) -> list[InputStep]:
    axes, centre, parents = form.axes, list(form.body.centre), list(form.body.parents)

    def centred(x: np.ndarray) -> np.ndarray:
        x = np.concatenate([x, np.zeros((form.persons, *x.shape[1:]))])[: form.persons]
        present = x.any((2, 3))
        x[..., :axes] -= x[present][0, centre, :axes].mean(0)
        x[~present] = np.nan
        return x

    def in_unit_range(x: np.ndarray) -> np.ndarray:
        low, high = (extreme(x[..., :axes], (0, 1, 2)) for extreme in (np.nanmin, np.nanmax))
        return np.concatenate([(2 * x[..., :axes] - low - high) / np.maximum(high - low, 1e-6), x[..., axes:]], -1)

    def minus(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.concatenate([(a - b)[..., :axes], (a + b)[..., axes:] / 2], -1)

    confidence = " A confidence becomes the mean of the two." * ("c" in form.channels)
    centring = InputStep(
        f"Take the mean of the joints {centre} (counted from 0) in the first person's first frame, and subtract it "
        f"from all coordinates. A confidence channel is left alone. Pad to {form.persons} person(s) with zeros; here "
        "and below, an absent person stays zero.",
        centred,
    )
    ranging = InputStep("Map each axis linearly to [-1, 1], by its extremes over the whole clip.", in_unit_range)
    bones = InputStep(
        f"Subtract from each joint its parent; the parents are {parents}.{confidence}",
        lambda x: minus(x, x[..., parents, :]),
    )
    motion = InputStep(
        f"Replace each frame that was taken by the next minus itself, and the last by zeros.{confidence}",
        lambda x: minus(np.concatenate([x[..., 1:, :, :], np.nan * x[..., :1, :, :]], -3), x),
    )
    arranging = InputStep(
        f"Arrange the result as [batch, {outer_axis}channel, frame, joint, person].",
        lambda x: np.nan_to_num(x).swapaxes(-1, -4).astype(np.float32),
    )
    return [
        centring,
        *[ranging] * (sampling.normalise == "range"),
        choice_of_frames,
        *[bones] * ("bone" in sampling.stream),
        *[motion] * ("motion" in sampling.stream),
        arranging,
    ]


def _frames(sampling: Sampling, views: int) -> InputStep:
    count, last, i = sampling.frames, sampling.frames - 1, np.arange(sampling.frames)
    if views > 1:
        return _taking(
            f"Make {views} views, counted by v from 0. Of the n frames, view v takes frame "
            f"floor((i + (v + 0.5) / {views}) * n / {count}) for i = 0 to {last}.",
            lambda n: (2 * (i * views + np.arange(views)[:, None]) + 1) * n // (2 * views * count),
        )
    return {
        "bins": _taking(
            f"Of the n frames, take frame floor((i + 0.5) * n / {count}) for i = 0 to {last}.",
            lambda n: (2 * i + 1) * n // (2 * count),
        ),
        "random": _taking(
            f"Of the n frames, take frame floor(i * (n - 1) / {max(last, 1)}) for i = 0 to {last}.",
            lambda n: i * (n - 1) // max(last, 1),
        ),
        "crop": InputStep(
            f"Of the n frames, drop floor(n / 40) at each end, and resize the other m to {count} by linear "
            f"interpolation: output i lies at position (i + 0.5) * m / {count} - 0.5, clamped to [0, m - 1]. "
            "Where a person is absent from one of the two frames, take the nearer frame.",
            lambda x: _resized(x[:, x.shape[1] // 40 : x.shape[1] - x.shape[1] // 40], count),
        ),
    }[sampling.frame_sampling]


def _windows(sampling: SkeletonWindows | InertialWindows, steps: int, unit: str) -> InputStep:
    window, times = sampling.window, (np.arange(steps, dtype=np.float32)[:, None] + 0.5) / steps
    return _taking(
        f"For each step take the {unit} centre + (w - {window // 2}) * {sampling.stride} for w = 0 to {window - 1}, "
        "clamped to [0, n - 1]. What follows applies to each step alone.",
        lambda n: ((times * n).astype(int) + (np.arange(window) - window // 2) * sampling.stride).clip(0, n - 1),
    )


def _taking(description: str, numbers: Callable[[int], np.ndarray]) -> InputStep:
    """Takes the frames `numbers(n)` [..., T] of a clip of n."""
    return InputStep(description, lambda x: np.moveaxis(x[:, numbers(x.shape[1])], 0, -4))


def _resized(x: np.ndarray, count: int) -> np.ndarray:
    before, rest = np.divmod(np.maximum((2 * np.arange(count) + 1) * x.shape[1] - count, 0), 2 * count)
    after, share = np.minimum(before + 1, x.shape[1] - 1), rest[:, None, None] / (2 * count)
    blend = x[:, before] * (1 - share) + x[:, after] * share
    return np.where(np.isnan(blend), x[:, np.where(rest < count, before, after)], blend)
