"""The check that `train` makes before its first step, on whole recipes. Right kernels must raise no alarm."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np

from fastfusion import data, use_backend
from fastfusion.bench.harness.machine import release_memory
from fastfusion.bench.harness.results import OURS, Row
from fastfusion.bench.pipeline.epoch_rate import random_dataset
from fastfusion.bench.qualify.jobs import Job
from fastfusion.runtime.distributed import World
from fastfusion.runtime.hardware import choose_device
from fastfusion.tasks import load_recipe, task_class
from fastfusion.training.engine.monitor import Monitor
from fastfusion.training.engine.rehearsal import check_kernels
from fastfusion.training.trainer import build_learner

_TOY: tuple[str, ...] = ("batch_size=2", "precision=float32", "test=false", "input.frames=2")
_TOY += ("model.widths=[8]", "model.heads=1", "model.groups=2", "model.mag=false")
_SENSORS = ('data.modalities=["skeleton", "inertial"]',)


def _check(name: str, changes: tuple[str, ...], clips: Callable[[], data.Dataset]) -> Iterator[Row]:
    recipe, dataset, world, monitor = load_recipe(name, changes), clips(), World(choose_device()), Monitor(quiet=True)
    train = dataset.splits["train"]
    dataset = replace(dataset, splits={"train": train, "val": train if recipe.test else np.arange(0)})
    learner = build_learner(task_class(recipe.task).for_dataset(recipe, dataset, train), dataset, None, world, monitor)
    # Under "fused", an alarm raises. The passes go to a folder of their own, so that none is remembered from before.
    with TemporaryDirectory() as cache, mock.patch.dict(os.environ, FASTFUSION_CACHE=cache), use_backend("fused"):
        check_kernels(learner, dataset, monitor)
    yield Row("verify", f"the check before training {name}", OURS, None, "", note="no alarm")
    del learner
    release_memory()


def self_check_jobs(toy: bool) -> Iterator[Job]:
    covers = f"{__name__} fastfusion.models.MAFormer fastfusion.models.UCFFormer"

    def job(name: str, changes: tuple[str, ...], clips: Callable[[], data.Dataset], gib: float) -> Job:
        work = partial(_check, name, changes, clips)
        return Job("verify", f"the check before training {name}", work, covers, gib, seconds=900)

    if toy:
        yield job("demo", _TOY, partial(random_dataset, "kinect20", 1, 2), 1)
        return
    yield job("maformer-ntu60-xsub-paper", (), partial(random_dataset, "ntu25", 2, 32), 12)
    yield job("maformer", (), data.synthetic, 2)
    yield job("ucfformer-utd-paper", _SENSORS, data.synthetic, 2)
    yield job("ucfformer", _SENSORS, data.synthetic, 2)
