"""The training loop."""

import math
import signal
import time

import numpy as np
import torch

from fastfusion.data import Dataset
from fastfusion.errors import InputError
from fastfusion.inference import metrics
from fastfusion.inference.classifier import Classifier
from fastfusion.profiling import annotate
from fastfusion.recipes.optimizer import learning_rate
from fastfusion.runs.folder import TENSORBOARD
from fastfusion.runtime.hardware import tuned_convolutions
from fastfusion.tasks.base import Draw
from fastfusion.training.engine.checkpoint import Checkpoints, Standing
from fastfusion.training.engine.late_losses import Readings
from fastfusion.training.engine.learner import Learner
from fastfusion.training.engine.monitor import Monitor
from fastfusion.training.engine.order import epoch_order, steps_per_epoch
from fastfusion.training.engine.signals import Interrupted, StopRequest, deferred_signals
from fastfusion.training.engine.tensorboard import EventLog


class Loop:
    """Takes a learner from `standing` to the end of its recipe. The batch, rate and randomness of a step depend on the
    step's number alone, which is what makes a resumed run repeat an unbroken one."""

    def __init__(
        self, learner: Learner, dataset: Dataset, checkpoints: Checkpoints, standing: Standing, monitor: Monitor
    ) -> None:
        self.learner, self.dataset, self.checkpoints, self.standing = learner, dataset, checkpoints, standing
        self.monitor, self.recipe, self.world = monitor, learner.task.recipe, learner.world
        self.steps_per_epoch = steps_per_epoch(self.recipe, len(dataset.splits["train"]))
        self.steps = self.recipe.epochs * self.steps_per_epoch
        self._events = EventLog(checkpoints.path.with_name(TENSORBOARD))
        self._readings = Readings()
        self._steps_read = standing.step
        self._clock = time.perf_counter()
        self._validator = Classifier(learner.task, learner.result, self.world.device, learner.dtype)
        self._validation_feed = self._validator.feed(dataset) if dataset.splits["val"].size else None

    def run(self) -> None:
        self.learner.model.train()
        self.world.on_leader(lambda: self._events.start(self.standing.history))
        progress = self.monitor.training(self.recipe, self.standing, self.steps_per_epoch)
        with deferred_signals() as request, tuned_convolutions(), progress:
            self._clock = time.perf_counter()
            while self.standing.step < self.steps:
                self._run_epoch(request)
        self._obey(*self.world.any_of(request.signal_number))  # one that came after the last step

    def _run_epoch(self, request: StopRequest) -> None:
        epoch, first = divmod(self.standing.step, self.steps_per_epoch)
        order = epoch_order(self.recipe, self.dataset.splits["train"], self.dataset.labels, epoch)
        for index in range(first, self.steps_per_epoch):
            last = index == self.steps_per_epoch - 1
            figures = self._step(order[index], epoch, index)
            due = self.world.leads and self.checkpoints.due(epoch_ended=last)
            stop, save = self.world.any_of(request.signal_number, due or self.standing.step == self.steps)
            self._readings.put(self.world.average(figures))
            self._read_figures(drain=bool(last or stop or save))
            if last:
                self._finish_epoch(epoch)
            if stop or save:
                self._save()
            self._obey(stop)

    def _obey(self, signal_number: int) -> None:
        if signal_number:
            name = signal.Signals(signal_number).name
            raise Interrupted(f"{name}: saved step {self.standing.step}; add --resume to continue", signal_number)

    def _step(self, batch: np.ndarray, epoch: int, index: int) -> torch.Tensor:
        clips = self.world.share(batch)
        draw = Draw(self.recipe.seed, epoch, index * len(batch) + self.world.rank * len(clips))
        with annotate("fetch"):
            fetched = self.learner.feed.fetch(clips, draw)
        labels = torch.from_numpy(self.dataset.labels[clips])
        figures = self.learner.step(fetched, labels, self.standing.step, self._rate(self.standing.step))
        self.standing.step += 1
        return figures

    def _rate(self, step: int) -> float:
        return learning_rate(self.recipe.optimizer, step, self.steps_per_epoch, self.recipe.epochs)

    def _read_figures(self, *, drain: bool) -> None:
        for loss, top1 in self._readings.take(drain=drain):
            self._steps_read += 1
            if not math.isfinite(loss):
                raise self._diverged(f"the loss became {loss} at step {self._steps_read}")
            self.standing.epoch_loss += loss
            self.standing.epoch_top1 += top1
            self.monitor.step_done(loss)

    def _finish_epoch(self, epoch: int) -> None:
        standing = self.standing
        self._count_time()
        row = {
            "epoch": epoch + 1,
            "loss": standing.epoch_loss / self.steps_per_epoch,
            "top1": standing.epoch_top1 / self.steps_per_epoch,
            "lr": self._rate(standing.step - 1),
            "seconds": standing.seconds,
        }
        standing.epoch_loss = standing.epoch_top1 = 0.0
        if scores := self._validate():
            row |= {"validation_loss": scores["loss"], "validation_top1": scores["top1"]}
        standing.history.append(row)
        if scores and self.recipe.keep == "best" and max(standing.history, key=_merit) is row:
            standing.best_epoch = epoch + 1
            standing.best_weights = {name: t.clone() for name, t in self.learner.result.state_dict().items()}
        self.world.on_leader(lambda: self._events.add(row))
        self.monitor.epoch_done(row)

    def _validate(self) -> dict[str, float] | None:
        if self._validation_feed is None:
            return None
        clips = self.dataset.splits["val"]
        self.world.copy_from_leader(self.learner.result)
        self.learner.result.eval()
        with annotate("validate"):
            logits = self._validator.shared_logits(self._validation_feed, clips, self.world)
        self.learner.model.train()
        return metrics.score(logits, self.dataset.labels[clips])

    def _save(self) -> None:
        self._count_time()
        self._check_weights()
        with annotate("checkpoint"):
            self.world.on_leader(lambda: self.checkpoints.save(self.learner, self.standing))

    def _count_time(self) -> None:
        previous, self._clock = self._clock, time.perf_counter()
        self.standing.seconds += self._clock - previous

    def _check_weights(self) -> None:
        """A step with a finite loss can still ruin the weights, and those must not replace a good checkpoint."""
        tensors = [tensor for tensor in self.learner.model.state_dict().values() if tensor.is_floating_point()]
        ruined = not torch.nn.utils.get_total_norm(tensors).isfinite()
        if self.world.any_of(ruined)[0]:
            raise self._diverged(f"the weights stopped being finite by step {self.standing.step}")

    def _diverged(self, what: str) -> InputError:
        path = self.checkpoints.path
        kept = f"the last good checkpoint is {path}" if path.exists() else "no checkpoint had been saved yet"
        return InputError(
            f"{path.parent}: {what}; {kept}. In a new --out, lower optimizer.lr or set optimizer.clip_norm"
        )


def _merit(row: dict[str, float]) -> tuple[float, float]:
    return row["validation_top1"], -row["validation_loss"]
