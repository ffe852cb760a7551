"""What the samplers do to a stored clip in evaluation, in words for an exported model's notes.

The work itself is the extension's. The tests follow these sentences, and compare the result with it.
"""

from collections.abc import Iterable, Iterator, Sequence

from fastfusion.data.cleaning.steps import Step
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.sampling.settings import InertialWindows, Sampling, SkeletonWindows

_FRAMES = {
    "bins": "Of the n frames, take frame floor((i + 0.5) * n / {count}) for i = 0 to {last}.",
    "views": "Make {views} views, counted by v from 0. Of the n frames, view v takes frame "
    "floor((i + (v + 0.5) / {views}) * n / {count}) for i = 0 to {last}.",
    "random": "Of the n frames, take frame floor(i * (n - 1) / {gaps}) for i = 0 to {last}.",
    "crop": "Of the n frames, drop floor(n / 40) at each end, and resize the other m to {count} by linear "
    "interpolation: output i lies at position (i + 0.5) * m / {count} - 0.5, clamped to [0, m - 1]. "
    "Where a person is absent from one of the two frames, take the nearer frame.",
}


def numbered(steps: Iterable[Step | str]) -> str:
    sentences = (step if isinstance(step, str) else step.describe() for step in steps)
    return "\n".join(f"{number}. {sentence}" for number, sentence in enumerate(sentences, start=1))


def skeleton_input(form: ClipFormat, sampling: Sampling, views: int = 1) -> Iterator[str]:
    """As `SkeletonSampler` without a key, or its `views`."""
    rule, count = _FRAMES["views" if views > 1 else sampling.frame_sampling], sampling.frames
    frames = rule.format(count=count, last=count - 1, gaps=max(count - 1, 1), views=views)
    return _skeleton(form, sampling, frames, "view, " if views > 1 else "")


def skeleton_windows(form: ClipFormat, sampling: SkeletonWindows) -> Iterator[str]:
    return _skeleton(form, sampling, _windows(sampling, "frames"), "step, ")


def inertial_windows(sampling: InertialWindows, mean: Sequence[float], deviation: Sequence[float]) -> Iterator[str]:
    yield f"Subtract {mean} from the channels, and divide by {deviation}."
    yield _windows(sampling, "samples")
    if count := sampling.overview:
        yield (
            f"To the window of step s, of S steps, append the samples floor((s * {count} + i + 0.5) * n / "
            f"(S * {count})) for i = 0 to {count - 1}."
        )
    yield "Arrange the result as [batch, step, sample, channel]."


def _skeleton(form: ClipFormat, sampling: Sampling, choice_of_frames: str, outer_axis: str) -> Iterator[str]:
    confidence = " A confidence becomes the mean of the two." if "c" in form.channels else ""
    yield (
        f"Take the mean of the joints {list(form.body.centre)} (counted from 0) in the first person's first frame, and "
        f"subtract it from all coordinates. A confidence channel is left alone. Pad to {form.persons} person(s) with "
        "zeros; here and below, an absent person stays zero."
    )
    if sampling.normalise == "range":
        yield "Map each axis linearly to [-1, 1], by its extremes over the whole clip."
    yield choice_of_frames
    if "bone" in sampling.stream:
        yield f"Subtract from each joint its parent; the parents are {list(form.body.parents)}.{confidence}"
    if "motion" in sampling.stream:
        yield f"Replace each frame that was taken by the next minus itself, and the last by zeros.{confidence}"
    yield f"Arrange the result as [batch, {outer_axis}channel, frame, joint, person]."


def _windows(sampling: SkeletonWindows | InertialWindows, unit: str) -> str:
    return (
        f"For each step take the {unit} centre + (w - {sampling.window // 2}) * {sampling.stride} for w = 0 to "
        f"{sampling.window - 1}, clamped to [0, n - 1]. What follows applies to each step alone."
    )
