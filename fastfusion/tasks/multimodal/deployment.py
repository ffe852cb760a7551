"""The inputs of an exported UCFFormer, and what a deployer must do to a raw clip to get them."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from fastfusion.data import ClipFormat
from fastfusion.data.cleaning.inertial import inertial_steps
from fastfusion.data.cleaning.skeleton import skeleton_steps
from fastfusion.data.sampling.plain import inertial_in_windows, skeleton_in_windows
from fastfusion.data.sampling.settings import MultimodalSampling
from fastfusion.data.sampling.steps import inertial_windows, numbered, skeleton_windows
from fastfusion.data.sampling.video import JPEG_QUALITY
from fastfusion.tasks.base import Inputs


def example_inputs(modalities: Sequence[str], sampling: MultimodalSampling, form: ClipFormat, batch: int) -> Inputs:
    """Random clips. Each but the first lacks one modality, if it has another."""
    joints = form.layout.joints if form.layout else 0
    shapes = {
        "skeleton": (len(form.channels), sampling.skeleton.window, joints, form.persons),
        "inertial": (sampling.inertial.window + sampling.inertial.overview, form.inertial_channels),
        "rgb": (3, sampling.rgb.size, sampling.rgb.size),
    }
    inputs = {modality: torch.rand(batch, sampling.steps, *shapes[modality]) for modality in modalities}
    mask = torch.arange(batch)[:, None] != torch.arange(len(modalities)) + 1
    return inputs | {"mask": mask | (len(modalities) == 1)}


def plain_inputs(
    modalities: Sequence[str], sampling: MultimodalSampling, statistics: list[list[float]] | None
) -> dict[str, partial[np.ndarray]]:
    inputs = {}
    if "skeleton" in modalities:
        settings = {key: getattr(sampling.skeleton, key) for key in ("window", "stride", "stream", "normalise")}
        inputs["skeleton"] = partial(skeleton_in_windows, steps=sampling.steps, **settings)
    if statistics is not None:
        settings = {key: getattr(sampling.inertial, key) for key in ("window", "stride", "overview")}
        settings["mean"], settings["deviation"] = statistics
        inputs["inertial"] = partial(inertial_in_windows, steps=sampling.steps, **settings)
    return inputs


def preprocessing(
    modalities: Sequence[str], sampling: MultimodalSampling, form: ClipFormat, statistics: list[list[float]] | None
) -> str:
    steps = {}
    if "skeleton" in modalities:
        steps["skeleton"] = numbered([*skeleton_steps(form), *skeleton_windows(form, sampling.skeleton)])
    if statistics is not None:
        steps["inertial"] = numbered([*inertial_steps(form), *inertial_windows(sampling.inertial, *statistics)])
    side, size = sampling.rgb.side, sampling.rgb.size
    steps["rgb"] = (
        "1. Take each step's centre frame.\n"
        f"2. Cut out its central square, and resize that to {side} × {side} (by area when shrinking, else linearly).\n"
        f"3. Keep the central {size} × {size}. (Training saw the frames as JPEG of quality {JPEG_QUALITY}.)\n"
        "4. Divide the RGB values by 255, and arrange them as [batch, step, channel, row, column]."
    )
    sections = [
        f"A clip has {sampling.steps} steps. In a modality with n frames or samples, step s (from 0) is centred on "
        f"number floor((s + 0.5) * n / {sampling.steps}).",
        f"`mask` has a column for each of {', '.join(modalities)}, in that order: true where the clip has it. "
        "Give zeros for an absent modality.",
    ]
    return "\n\n".join([*sections, *(f"### {modality}\n\n{steps[modality]}" for modality in modalities)])
