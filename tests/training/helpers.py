"""Runs that train in about a second."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from fastfusion import training

TINY = ("epochs=3", "batch_size=8", "min_steps_per_epoch=1", "model.widths=[16]", "input.frames=6", "report=false")


def tiny(*overrides):
    return training.load_recipe("demo", [*TINY, "device=cpu", *overrides])


def train(out, data, *overrides, **options):
    return training.train(tiny(*overrides), data, out, quiet=True, **options)


def weights(run):
    return load_file(Path(run) / "model.safetensors")


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def skeleton_files(folder):
    return sorted(Path(folder).glob("*/*_skeleton.npy"))
