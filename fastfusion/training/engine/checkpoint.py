"""One atomic file with all that a run needs to continue exactly."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fastfusion.errors import InputError
from fastfusion.runs.folder import check_settings
from fastfusion.runs.tensor_files import read_tensors, write_tensors
from fastfusion.runtime.hardware import Precision
from fastfusion.training.engine.learner import Learner

# Saving at the end of an epoch may cost this share of the time.
SAVING_SHARE = 0.02
_BEST = "best."


@dataclass
class Standing:
    """How far a run has come."""

    step: int = 0
    seconds: float = 0.0
    epoch_loss: float = 0.0  # summed over the steps of the unfinished epoch
    epoch_top1: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int | None = None
    best_weights: dict[str, torch.Tensor] = field(default_factory=dict)


def saved_precision(path: Path) -> Precision | None:
    """What a run has computed in so far, which "auto" need not choose again on another machine."""
    return read_tensors(path)[1].get("precision") if path.exists() else None


class Checkpoints:
    def __init__(self, path: Path, interval_seconds: float) -> None:
        self.path = path
        self._interval = interval_seconds
        self._saved_at = time.monotonic()
        self._cost = 0.0

    def due(self, *, epoch_ended: bool) -> bool:
        waited = time.monotonic() - self._saved_at
        return waited >= self._interval or (epoch_ended and waited * SAVING_SHARE >= self._cost)

    def save(self, learner: Learner, standing: Standing) -> None:
        started = time.monotonic()
        details = {key: value for key, value in vars(standing).items() if key != "best_weights"}
        details |= {"settings": learner.task.fixed_settings(), "precision": str(learner.dtype).removeprefix("torch.")}
        tensors = learner.state() | {_BEST + name: tensor for name, tensor in standing.best_weights.items()}
        write_tensors(self.path, tensors, details)
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - started

    def restore(self, learner: Learner) -> Standing:
        """Where the run stood at its last checkpoint, or at its start if there is none."""
        # Other machines need not see the first one's disk.
        saved = learner.world.on_leader(lambda: read_tensors(self.path) if self.path.exists() else None)
        if saved is None:
            return Standing()
        tensors, details = saved
        check_settings(self.path.parent, learner.task, details)
        progress = {key: value for key, value in details.items() if key not in ("settings", "precision")}
        best = {name.removeprefix(_BEST): tensor for name, tensor in tensors.items() if name.startswith(_BEST)}
        try:
            learner.load_state(tensors)
            return Standing(**progress, best_weights=best)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"{self.path}: is not a checkpoint of this run's model") from error
