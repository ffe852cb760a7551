"""A run folder's files, held in memory, so that an estimator can be pickled and leaves nothing on the disk."""

import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from fastfusion import files
from fastfusion.data import Dataset
from fastfusion.errors import InputError
from fastfusion.inference.predictor import Predictor
from fastfusion.recipes.recipe import Recipe
from fastfusion.runs.folder import METRICS, MODEL, RECIPE, REPORT, SERIES, SPLIT, open_runs
from fastfusion.runtime.distributed import World
from fastfusion.runtime.hardware import choose_device
from fastfusion.training.engine.monitor import Monitor
from fastfusion.training.engine.signals import Interrupted
from fastfusion.training.trainer import train_run

_KEPT = (SERIES, SPLIT, RECIPE, MODEL, METRICS, REPORT)
# Models are seeded through PyTorch's one generator, so threads take turns.
_GENERATOR = threading.Lock()


class HeldRun:
    def __init__(self, contents: dict[str, bytes]) -> None:
        self.contents = contents
        self._predictors: dict[str, Predictor] = {}
        self._in_use = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldRun, (self.contents,)

    @staticmethod
    def read(folder: Path) -> "HeldRun":
        """A run, or a series of runs."""
        places = {folder / place for run in open_runs([folder]) for place in _way(run.folder.relative_to(folder))}
        paths = [place / name for place in sorted(places) for name in _KEPT if (place / name).exists()]
        with files.blaming(folder):
            return HeldRun({path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})

    @staticmethod
    def train(recipe: Recipe, dataset: Dataset, *, quiet: bool) -> "HeldRun":
        device = choose_device(recipe.device)
        try:
            with _scratch() as folder, _isolated(device):
                train_run(recipe, folder, World(device), Monitor(quiet=quiet), resume=False, given=dataset)
                return HeldRun.read(folder)
        except Interrupted as stop:
            number = stop.signal_number
        # There is no checkpoint left to resume from, so the signal now does what it would have done.
        signal.raise_signal(number)
        raise KeyboardInterrupt

    def write(self, folder: Path) -> None:
        for name, content in self.contents.items():
            with files.writing(folder):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            files.write_atomically(folder / name, content)

    @contextmanager
    def predictor(self, device: str) -> Iterator[Predictor]:
        """For one thread at a time, since a CUDA graph has one set of buffers."""
        with self._in_use:
            if device not in self._predictors:
                with _scratch() as folder, _GENERATOR:
                    self.write(folder)
                    self._predictors[device] = Predictor(folder, device=device)
            yield self._predictors[device]


def _way(path: Path) -> list[Path]:
    return [path, *path.parents]


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="fastfusion-") as folder:
        try:
            yield Path(folder)
        except InputError as error:
            raise InputError(str(error).removeprefix(f"{folder}: ")) from None


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Leaves the caller's random numbers and current GPU as they were, and trains within their `no_grad` too."""
    on_gpu = device.type == "cuda"
    with (
        _GENERATOR,
        torch.random.fork_rng(devices=[device] * on_gpu),
        torch.cuda.device(device) if on_gpu else nullcontext(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield
