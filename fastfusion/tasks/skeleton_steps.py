"""Describes, for someone who deploys an exported model, how a raw skeleton clip becomes its input."""

from fastfusion.data import ClipFormat, Sampling
from fastfusion.data.cleaning.steps import BODY_SIZE
from fastfusion.layouts import Layout

_FRAMES = {
    "bins": "Of the n frames, take frame floor((i + 0.5) * n / {T}) for i = 0 to {last}.",
    "views": (
        "Make {views} views, counted by v from 0. Of the n frames, view v takes frame "
        "floor((i + (v + 0.5) / {views}) * n / {T}) for i = 0 to {last}."
    ),
    "random": "Of the n frames, take frame floor(i * (n - 1) / {last}) for i = 0 to {last}.",
    "crop": (
        "Of the n frames, drop floor(n / 40) at each end, and resize the other m to {T} by linear interpolation: "
        "output i lies at position (i + 0.5) * m / {T} - 0.5, clamped to [0, m - 1]. Where a person is absent from one "
        "of the two frames, take the nearer frame."
    ),
}


def cleaning_steps(clip_format: ClipFormat) -> list[str]:
    assert clip_format.layout is not None
    unsure = f", or its confidence is below {clip_format.min_confidence:g}" if "c" in clip_format.channels else ""
    steps = [
        f"Record the {clip_format.layout.joints} joints of the layout {clip_format.layout.name}, with the channels "
        f"{', '.join(clip_format.channels).replace('c', 'confidence')}.",
        f"The model takes {clip_format.persons} person(s). Of more, keep the most active; pad fewer with zeros.",
        f"A joint is missing if it is NaN, or 0 or -1 on every axis{unsure}. Drop empty frames at the end. "
        "Interpolate other missing joints linearly over time, with a confidence of 0. One that is never seen takes "
        "its parent's place.",
    ]
    if clip_format.image_size:
        width, height = clip_format.image_size
        steps.append(f"Multiply y by the image's height, {height}, and the other coordinates by its width, {width}.")
    if clip_format.y_down:
        steps.append("Negate y, so that it points up.")
    if clip_format.rescale:
        steps.append(
            f"Multiply all coordinates by {BODY_SIZE} / size. The size is the root mean square, over the first "
            "person's frames and joints, of a joint's distance from the mean of that frame's joints."
        )
    return steps


def sampling_steps(sampling: Sampling, layout: Layout, views: int) -> list[str]:
    return [*placing_steps(sampling, layout), frame_step(sampling, views), *stream_steps(sampling, layout)]


def placing_steps(sampling: Sampling, layout: Layout) -> list[str]:
    steps = [
        f"Take the mean of the joints {list(layout.centre)} (counted from 0) in the first person's first frame, and "
        "subtract it from all coordinates. A confidence channel is left alone, and an absent person stays zero."
    ]
    if sampling.normalise == "range":
        steps.append("Map each axis linearly to [-1, 1], by its least and greatest value over the whole clip.")
    return steps


def frame_step(sampling: Sampling, views: int) -> str:
    rule = _FRAMES[sampling.frame_sampling if views == 1 else "views"]
    return rule.format(T=sampling.frames, last=sampling.frames - 1, views=views)


def stream_steps(sampling: Sampling, layout: Layout) -> list[str]:
    confidence = "A confidence becomes the mean of the two."
    steps = []
    if "bone" in sampling.stream:
        steps.append(f"Subtract from each joint its parent; the parents are {list(layout.parents)}. {confidence}")
    if "motion" in sampling.stream:
        steps.append(f"Replace each frame by the next frame minus itself, and the last by zeros. {confidence}")
    return steps
