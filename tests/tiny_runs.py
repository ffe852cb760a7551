"""Runs that train in about a second."""

import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fastfusion import training
from fastfusion.training.engine.learner import Learner
from fastfusion.training.engine.signals import Interrupted

TINY = ("epochs=3", "batch_size=8", "min_steps_per_epoch=1", "model.widths=[16]", "input.frames=6", "report=false")
TINY_UCFFORMER = (
    *("epochs=1", "batch_size=8", "min_steps_per_epoch=1", "report=false", "device=cpu", "input.steps=2"),
    *(
        "model.dim=16",
        "model.heads=2",
        "model.skeleton.widths=[16]",
        "model.inertial.filters=4",
        "model.inertial.hidden=8",
    ),
    *("input.inertial.window=45", "model.rgb.architecture=resnet18", "model.rgb.weights=random", "input.rgb.size=32"),
)


def tiny(*overrides):
    return training.load_recipe("demo", [*TINY, "device=cpu", *overrides])


def train(out, data, *overrides, **options):
    return training.train(tiny(*overrides), data, out, quiet=True, **options)


def train_ucfformer(out, path, *overrides, recipe="ucfformer", **options):
    return training.train(training.load_recipe(recipe, [*TINY_UCFFORMER, *overrides]), path, out, quiet=True, **options)


def weights(run):
    return load_file(Path(run) / "model.safetensors")


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def skeleton_files(folder):
    return sorted(Path(folder).glob("*/*_skeleton.npy"))


def before_step(monkeypatch, step, action):
    original = Learner.step

    def patched(self, fetched, labels, number, rate):
        if number == step:
            action(self)
        return original(self, fetched, labels, number, rate)

    monkeypatch.setattr(Learner, "step", patched)


def interrupt(monkeypatch, out, clips, step, *settings, number=signal.SIGINT):
    with monkeypatch.context() as patch:
        before_step(patch, step, lambda learner: signal.raise_signal(number))
        with pytest.raises(Interrupted, match=f"saved step {step + 1}"):
            train(out, clips, *settings, resume=True)
