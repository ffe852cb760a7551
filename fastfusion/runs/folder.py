"""The run folder: its files, and opening a finished one."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import torch

from fastfusion import files
from fastfusion.errors import InputError
from fastfusion.runs.tensor_files import read_tensors, write_tensors
from fastfusion.settings import first_difference
from fastfusion.tasks import load_recipe, task_class
from fastfusion.tasks.base import Task, Trained, first_misfit

RECIPE = "recipe.toml"
MODEL = "model.safetensors"
METRICS = "metrics.json"
SPLIT = "split.json"
CHECKPOINT = "checkpoint.safetensors"
REPORT = "report.html"
TENSORBOARD = "tensorboard"
SERIES = "series.json"
_LOCK = ".lock"


class Run(Trained):
    """A finished run. Opening one reads TOML, JSON and safetensors, and so never executes anything from it."""

    @staticmethod
    def open(folder: str | Path) -> "Run":
        folder = Path(folder).expanduser()
        if not folder.is_dir():
            raise InputError(f"{folder}: no such run folder")
        if (folder / SERIES).exists():
            raise InputError(f"{folder}: holds several runs; name one of its subfolders")
        if not (folder / RECIPE).exists():
            raise InputError(f"{folder}: is not a run folder (it has no {RECIPE})")
        if not (folder / MODEL).exists():
            raise InputError(f"{folder}: has no {MODEL} yet; finish the run with `train --resume`")
        weights, details = read_tensors(folder / MODEL)
        recipe = load_recipe(folder / RECIPE)
        try:
            task = task_class(recipe.task)(recipe, details["classes"], details["facts"])
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{folder / MODEL}: does not describe a {recipe.task} model ({error!r})") from error
        check_settings(folder, task, details)
        # Minus infinity is how a model's buffer masks attention.
        if ruined := [
            name for name, tensor in weights.items() if not (tensor.isfinite() | (tensor == -torch.inf)).all()
        ]:
            raise InputError(f"{folder / MODEL}: damaged ('{ruined[0]}' holds values that are not finite)")
        return Run(folder, task, weights)

    def build_model(self) -> torch.nn.Module:
        """The trained model, on the CPU and in evaluation mode."""
        with torch.random.fork_rng(devices=[]):
            model = self.task.build_model(pretrained=False)
        if name := first_misfit(model.state_dict(), self.weights):
            raise InputError(f"{self.folder / MODEL}: does not fit the model of {RECIPE}, first at '{name}'")
        model.load_state_dict(self.weights)
        return model.eval()


def open_runs(folders: Iterable[str | Path | Run]) -> list[Run]:
    """The runs in `folders`, where the folder of a series stands for all its members."""
    runs: list[Run] = []
    for given in folders:
        if isinstance(given, Run):
            runs.append(given)
        elif ((folder := Path(given).expanduser()) / SERIES).exists():
            runs += open_runs(folder / member for member in _members(folder))
        else:
            runs.append(Run.open(folder))
    return runs


def save_model(folder: Path, task: Task, model: torch.nn.Module) -> None:
    details = {"classes": task.classes, "facts": task.facts, "settings": task.fixed_settings()}
    write_tensors(folder / MODEL, model.state_dict(), details)


def check_settings(folder: Path, task: Task, details: Mapping[str, Any]) -> None:
    """Refuses a recipe that was edited after the weights with these `details` were saved. Format 1 has no record."""
    saved = details.get("settings", {})
    now = {key: value for key, value in task.fixed_settings().items() if key in saved}
    if difference := first_difference(saved, now):
        raise InputError(f"{folder / RECIPE}: does not fit the weights, which were trained with {difference}")


def check_vacant(folder: Path, marker: str, *, resume: bool) -> None:
    """Refuses a folder with anything in it, unless it holds `marker` and is to be resumed."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file; --out needs a new folder")
    if (folder / marker).exists():
        if not resume:
            raise InputError(f"{folder}: already holds a run; choose another --out, or add --resume to continue it")
    elif folder.exists() and any(
        entry.name not in (_LOCK, marker + files.PARTIAL_SUFFIX) for entry in folder.iterdir()
    ):
        raise InputError(f"{folder}: is not empty, and holds no such run to continue; choose another --out")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Creates the folder, and keeps other processes from training into it."""
    lock = filelock.FileLock(folder / _LOCK, blocking=False)
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"{folder}: another process is training into it") from None
    try:
        yield
    finally:
        lock.release()


def _members(folder: Path) -> list[str]:
    series = files.read_json(folder / SERIES)
    members = series.get("members") if isinstance(series, dict) else None
    if not isinstance(members, list) or any(name in ("", "..") or Path(str(name)).name != name for name in members):
        raise InputError(f"{folder / SERIES}: damaged (it must list subfolders under 'members')")
    return members
