"""What a run shows while it trains: notes and a progress bar."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from fastfusion.files import printable
from fastfusion.recipes.recipe import Recipe
from fastfusion.training.engine.checkpoint import Standing

# A log file gets a line for an epoch at most this often, in place of the bar.
LOG_SECONDS = 5.0


class Monitor:
    """Writes to standard error, which leaves standard output to results."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.fields[figures]}"),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=quiet or not self._console.is_terminal,
        )
        self._said: set[str] = set()

    def say(self, line: str) -> None:
        self._console.print(printable(line))

    def say_once(self, line: str) -> None:
        """For what every run of a series would repeat."""
        if line not in self._said:
            self._said.add(line)
            self.say(line)

    @contextmanager
    def training(self, recipe: Recipe, standing: Standing, steps_per_epoch: int) -> Iterator[None]:
        self._recipe, self._steps_per_epoch = recipe, steps_per_epoch
        self._logged_at = -LOG_SECONDS
        self._validation = ""
        bar = self._progress.add_task("", total=recipe.epochs * steps_per_epoch, completed=standing.step, figures="")
        try:
            with self._progress:
                yield
        finally:
            self._progress.remove_task(bar)

    def step_done(self, loss: float) -> None:
        (bar,) = self._progress.tasks
        epoch = int(bar.completed) // self._steps_per_epoch + 1
        figures = f"loss {loss:.3f}{self._validation}  {self._rate()}"
        self._progress.update(bar.id, advance=1, description=f"epoch {epoch}/{self._recipe.epochs}", figures=figures)

    def epoch_done(self, row: dict[str, float]) -> None:
        if "validation_top1" in row:
            self._validation = f"  validation {row['validation_top1']:.1%}"
        due = not self._console.is_terminal and time.monotonic() - self._logged_at >= LOG_SECONDS
        if due or row["epoch"] == self._recipe.epochs:
            self._logged_at = time.monotonic()
            line = f"epoch {row['epoch']}/{self._recipe.epochs}  loss {row['loss']:.3f}  top-1 {row['top1']:.1%}"
            left = self._progress.tasks[0].time_remaining
            pace = "" if left is None else f"  {self._rate()}  {timedelta(seconds=left)} left"
            self.say(line + self._validation + pace)

    def _rate(self) -> str:
        steps_per_second = self._progress.tasks[0].speed
        return f"{steps_per_second * self._recipe.batch_size:,.0f} clips/s" if steps_per_second else ""
