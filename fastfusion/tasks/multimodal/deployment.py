"""The inputs of an exported UCFFormer, and what a deployer must do to a raw clip to get them."""

from collections.abc import Sequence

import torch

from fastfusion.data import ClipFormat
from fastfusion.data.sampling.settings import InertialWindows, MultimodalSampling, SkeletonWindows
from fastfusion.data.sampling.video import JPEG_QUALITY
from fastfusion.tasks.base import Inputs
from fastfusion.tasks.skeleton_steps import cleaning_steps, placing_steps, stream_steps


def example_inputs(modalities: Sequence[str], sampling: MultimodalSampling, form: ClipFormat, batch: int) -> Inputs:
    """Random clips. Each but the first lacks one modality, if it has another."""
    joints = form.layout.joints if form.layout else 0
    shapes = {
        "skeleton": (len(form.channels), sampling.skeleton.window, joints, form.persons),
        "inertial": (sampling.inertial.window, form.inertial_channels),
        "rgb": (3, sampling.rgb.size, sampling.rgb.size),
    }
    inputs = {modality: torch.rand(batch, sampling.steps, *shapes[modality]) for modality in modalities}
    mask = torch.arange(batch)[:, None] != torch.arange(len(modalities)) + 1
    return inputs | {"mask": mask | (len(modalities) == 1)}


def preprocessing(
    modalities: Sequence[str], sampling: MultimodalSampling, form: ClipFormat, statistics: list[list[float]] | None
) -> str:
    steps: dict[str, list[str]] = {}
    if "skeleton" in modalities and form.layout:
        steps["skeleton"] = [
            *cleaning_steps(form),
            *placing_steps(sampling.skeleton, form.layout),
            _window_step(sampling.skeleton, "frames"),
            *(f"Within each window: {step}" for step in stream_steps(sampling.skeleton, form.layout)),
            "Arrange the result as [batch, step, channel, frame, joint, person].",
        ]
    if statistics is not None:
        steps["inertial"] = [
            f"If the samples have times, interpolate them linearly to {form.inertial_rate:g} Hz.",
            f"Subtract {statistics[0]} from the channels, and divide them by {statistics[1]}.",
            _window_step(sampling.inertial, "samples"),
            "Arrange the result as [batch, step, sample, channel].",
        ]
    if "rgb" in modalities:
        side, size = sampling.rgb.side, sampling.rgb.size
        steps["rgb"] = [
            "Take each step's centre frame.",
            f"Cut out its central square, and resize that to {side} × {side} (by area when shrinking, else linearly).",
            f"Keep the central {size} × {size}. (Training saw the frames as JPEG of quality {JPEG_QUALITY}.)",
            "Divide the RGB values by 255, and arrange them as [batch, step, channel, row, column].",
        ]
    sections = [
        f"A clip has {sampling.steps} steps. In a modality with n frames or samples, step s (from 0) is centred on "
        f"number floor((s + 0.5) * n / {sampling.steps}).",
        f"`mask` has a column for each of {', '.join(modalities)}, in that order: true where the clip has it. "
        "Give zeros for an absent modality.",
    ]
    for modality in modalities:
        numbered = "\n".join(f"{number}. {step}" for number, step in enumerate(steps[modality], start=1))
        sections.append(f"### {modality}\n\n{numbered}")
    return "\n\n".join(sections)


def _window_step(windows: SkeletonWindows | InertialWindows, unit: str) -> str:
    return (
        f"For each step take the {unit} centre + (w - {windows.window // 2}) * {windows.stride} for w = 0 to "
        f"{windows.window - 1}, clamped to [0, n - 1]."
    )
