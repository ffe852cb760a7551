"""A whole epoch of `fastfusion train` against the bare step, replayed back to back on one fixed batch."""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from fastfusion import data, layouts
from fastfusion.bench.harness.results import OURS, Row
from fastfusion.bench.harness.timing import wall_times
from fastfusion.runtime.distributed import World
from fastfusion.runtime.hardware import choose_device, choose_dtype
from fastfusion.tasks.base import Draw, Inputs
from fastfusion.tasks.skeleton import SkeletonFeed, SkeletonTask
from fastfusion.training import load_recipe
from fastfusion.training.engine.checkpoint import Checkpoints, Standing
from fastfusion.training.engine.learner import Learner
from fastfusion.training.engine.loop import Loop
from fastfusion.training.engine.monitor import Monitor

# The first epoch compiles and captures. The second holds the first checkpoint, which no later one may follow so soon.
SKIPPED_EPOCHS, TIMED_EPOCHS = 2, 3

RECIPE = "maformer-ntu60-xsub-paper"
SHORT_CLIPS: tuple[str, ...] = ("passes=5", "label_smoothing=0.1", "model.joint_embedding=true")
SHORT_CLIPS += ("input.frames=48", "input.frame_sampling=bins", "input.scale=0.1")
PROBLEMS = {  # changes to the recipe, layout, persons, training clips, whether they are on the GPU
    "32×3×48×20×1, 67 steps an epoch": (SHORT_CLIPS, "kinect20", 1, 431, None),
    "32×3×120×25×2, 20 steps an epoch": ((), "ntu25", 2, 640, None),
    "32×3×120×25×2, 20 steps an epoch, clips in host memory": ((), "ntu25", 2, 640, False),
}


@dataclasses.dataclass
class FixedBatch:
    inputs: Inputs

    def fetch(self, clips: np.ndarray, draw: Draw) -> Inputs:
        return {}

    def assemble(self, fetched: Inputs) -> Inputs:
        return self.inputs


def random_dataset(layout_name: str, persons: int, clips: int) -> data.Dataset:
    random, layout, small = np.random.default_rng(0), layouts.resolve(layout_name), data.synthetic(2, 1)
    arrays = [random.normal(0, 0.3, (persons, 80, layout.joints, 3)).astype(np.float32) for _ in range(clips)]
    return dataclasses.replace(
        small,
        names=[str(index) for index in range(clips)],
        format=data.ClipFormat(layout, persons=persons),
        skeleton=data.ClipStore.from_arrays(arrays),
        inertial=None,
        subjects=None,
        labels=random.integers(0, len(small.classes), clips),
        splits={"train": np.arange(clips), "val": np.arange(0), "test": np.arange(0)},
    )


def measure(match: str = "") -> Iterator[Row]:
    for label, problem in PROBLEMS.items():
        if match in label:
            yield from _measure(label, *problem)


def _measure(
    label: str, changes: tuple[str, ...], layout: str, persons: int, clips: int, resident: bool | None
) -> Iterator[Row]:
    recipe = load_recipe(RECIPE, [*changes, f"epochs={SKIPPED_EPOCHS + TIMED_EPOCHS}", "optimizer.lr=0.01"])
    dataset, world = random_dataset(layout, persons, clips), World(choose_device())
    task, dtype = SkeletonTask.for_dataset(recipe, dataset, dataset.splits["train"]), choose_dtype("auto", world.device)
    model = task.build_model(pretrained=False).to(world.device)
    sampler = data.SkeletonSampler(dataset, recipe.input, device=world.device, resident=resident)
    learner, standing = Learner(task, model, SkeletonFeed(sampler, training=True), world, dtype), Standing()
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Path(folder) / "checkpoint", recipe.checkpoint_seconds)
        loop = Loop(learner, dataset, checkpoints, standing, Monitor(quiet=True))
        loop.run()
    seconds = standing.history[-1]["seconds"] - standing.history[SKIPPED_EPOCHS - 1]["seconds"]
    in_epoch = 1e3 * seconds / (TIMED_EPOCHS * loop.steps_per_epoch)
    del learner, loop  # and their graph's memory
    torch.cuda.empty_cache()

    bare = Learner(task, model, FixedBatch({"skeleton": sampler(np.arange(recipe.batch_size))}), world, dtype)
    labels = torch.tensor(dataset.labels[: recipe.batch_size], device=world.device)
    alone = wall_times({"bare": lambda: bare.step({}, labels, 0, 1e-4)}, rounds=3, calls=10)["bare"] / 1e3
    yield Row("epoch_rate", label, OURS, in_epoch, "ms", note=f"{alone / in_epoch:.1%} of the bare step's rate")
    yield Row("epoch_rate", label, "bare step", alone, "ms")
