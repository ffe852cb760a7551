"""Whether UCFFormer's training step waits for video: fed by the sampler, against one batch that stays on the device."""

import dataclasses
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from fastfusion import data
from fastfusion.bench.harness.results import OURS, Row
from fastfusion.bench.harness.timing import wall_times
from fastfusion.data.formats.video import opencv
from fastfusion.data.sampling.frame_cache import BoundedCache
from fastfusion.runtime.distributed import World
from fastfusion.runtime.graphs import to_device
from fastfusion.runtime.hardware import choose_device, choose_dtype
from fastfusion.tasks.base import Draw
from fastfusion.tasks.multimodal import UCFFormerTask
from fastfusion.training import load_recipe
from fastfusion.training.engine.learner import Learner


def _write_video(path: Path, random: np.random.Generator) -> data.Video:
    """Blurred noise, which compresses worse than a real scene."""
    cv2 = opencv()
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 15, (320, 256))
    for frame in random.integers(256, size=(24, 32, 40, 3), dtype=np.uint8):
        writer.write(cv2.resize(frame, (320, 256)))
    writer.release()
    return data.Video(data.Source(path))


def _compare(folder: Path) -> dict[str, float]:
    random, dataset = np.random.default_rng(0), data.synthetic(subjects=2, trials=1)
    videos = [_write_video(folder / f"{clip}.avi", random) for clip in range(len(dataset))]
    dataset = dataclasses.replace(dataset, videos=list(videos))
    recipe, world = load_recipe("ucfformer-utd", ["model.rgb.weights=random"]), World(choose_device())
    task = UCFFormerTask.for_dataset(recipe, dataset, dataset.splits["train"])
    assert isinstance(task, UCFFormerTask)
    task.cache = BoundedCache(folder / "cache", 2**30)
    model = task.build_model(pretrained=True).to(world.device)
    feed = task.feed(dataset, model, world.device, training=True)
    learner = Learner(task, model, feed, world, choose_dtype(recipe.precision, world.device))
    clips, epochs = np.arange(recipe.batch_size), itertools.count()
    labels, fixed = torch.tensor(dataset.labels[clips]), to_device(feed.fetch(clips, Draw()), world.device)
    works = {
        OURS: lambda: learner.step(feed.fetch(clips, Draw(epoch=next(epochs))), labels, 0, 1e-4),
        "one fixed batch": lambda: learner.step(fixed, labels, 0, 1e-4),
    }
    for _ in range(4):  # compiles and captures
        works[OURS]()
    return wall_times(works, rounds=2, calls=20)


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for name, time in _compare(Path(folder)).items():
            yield Row("video_feed", "ucfformer-utd's step, 8 clips with video", name, time)
