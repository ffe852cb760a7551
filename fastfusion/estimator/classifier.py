"""`ActionClassifier`."""

import dataclasses
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, column_or_1d

from fastfusion import data, files
from fastfusion.errors import InputError
from fastfusion.estimator.axes import StatedAxes, stated_axes
from fastfusion.estimator.held_run import HeldRun
from fastfusion.estimator.inputs import class_name, clips_in, encode_labels, raw_clips, settle_axes
from fastfusion.inference.classifier import without_label
from fastfusion.inference.predictor import Prediction
from fastfusion.recipes.recipe import Recipe
from fastfusion.runs.folder import METRICS, RECIPE
from fastfusion.settings import flatten, merge
from fastfusion.tasks import load_recipe, task_class

# What a run cannot say of itself: the types of the labels, and the axes of the arrays.
NOTES = "estimator.json"
# All clips train, and nothing is written.
_FIXED = {
    "report": False,
    "timeline": {"enabled": False},
    "data": {"path": None, "synthetic": False, "split": None, "test_share": 0, "test_subjects": (), "cache": False},
}
# The readers and the loop give advice to someone who has files and a command line.
_REWORDED = {
    r"(damaged|of the [\d,]+) file": r"\1 clip",
    r"data\.(layout|channels)\b": r"the parameter \1",
    r"put the word imu in the files' names( or set data\.modalities to \S+\])?": "name the axes in the parameter axes",
    r"List the real channels in data\.sensor_columns.*": "Leave it out of the clips",
    r"data\.sensor_columns can choose": "give the channels and the axes as in fit",
    r"add a 'subject' column": "give fit the subjects as groups",
    r"; (the last good checkpoint|no checkpoint).* In a new --out, lower optimizer\.lr": "; lower learning_rate",
}


class ActionClassifier(ClassifierMixin, BaseEstimator):
    """Learns actions from clips of any lengths: skeletons, inertial sensors or both.

    X is a list or an array of raw clips. A skeleton clip is [T,V,C] or [P,T,V,C], a sensor clip is [T,C], and a clip
    of both is `{"skeleton": ..., "inertial": ...}`. A parameter that is None leaves the choice to the recipe or to
    the data.

    Args:
        recipe: a shipped recipe's name, a TOML file or a `Recipe`. "auto" is "maformer" for skeletons alone, and
            otherwise "ucfformer".
        axes: a letter for each axis of one clip, such as "CT" or "CTVP", or such letters by modality. T is time,
            C channels, V joints, P persons and S sensors. It is asked for where the clips leave doubt.
        layout: the joints: a built-in layout's name, or a TOML file.
        channels: "xy", "xyz", "xyc" or "xyzc", where c is confidence.
        settings: any other keys of the recipe, such as `{"input.mirror": 0.5}`.
        device: "auto", "cpu", "cuda" or "cuda:N".
        random_state: the recipe's seed, or a NumPy `RandomState` to draw it from.
        verbose: whether to show the notes and the progress of training.

    Attributes:
        classes_: the labels, in the order of the columns of `predict_proba`.
        axes_: by modality, how the arrays are read.
        metrics_: the run's metrics.json, with the loss of each epoch under "history", and "notes" on the data.
    """

    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        recipe: str | Path | Recipe = "auto",
        epochs: int | None = None,
        *,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        axes: StatedAxes = None,
        layout: str | Path | None = None,
        channels: str | None = None,
        settings: Mapping[str, Any] | None = None,
        device: str | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.recipe = recipe
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.axes = axes
        self.layout = layout
        self.channels = channels
        self.settings = settings
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Trains on all the clips. `groups` are their subjects, who are kept whole if the recipe asks to validate."""
        with _reworded():
            clips, (classes, names) = clips_in(X), encode_labels(y)
            axes = settle_axes(clips, stated_axes(self.axes))
            raw = raw_clips(clips, axes)
            recipe = self._recipe({modality for clip in raw for modality in clip})
            options = {key.name: getattr(recipe.data, key.name) for key in dataclasses.fields(data.LoadOptions)}
            options["modalities"] = task_class(recipe.task).modalities_to_load(recipe)
            dataset = data.from_clips(raw, names, groups, **options)
            run = HeldRun.train(recipe, dataset, quiet=not self.verbose)
        return self._hold(run, classes, axes, recipe.device)

    def predict_proba(self, X: Any) -> np.ndarray:
        """[clips, classes]. It warns of clips that are unlike the training clips; `doubts` says which and why."""
        predictions = self._judge(X)
        if summary := without_label([prediction.reason for prediction in predictions], "clip"):
            warnings.warn(summary.replace("No label for", "The label is a guess for", 1), stacklevel=2)
        names = list(map(class_name, self.classes_))
        return np.array([[prediction.probabilities.get(name, 0.0) for name in names] for prediction in predictions])

    def predict(self, X: Any) -> np.ndarray:
        """Each clip's likeliest class."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def doubts(self, X: Any) -> list[str | None]:
        """For each clip, None, or the reason for which `fastfusion predict` would give it no label."""
        return [prediction.reason for prediction in self._judge(X)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, also for labels that scikit-learn cannot compare, such as the members of an enum."""
        truth, predicted = column_or_1d(y), self.predict(X)
        if not all(labels.dtype.kind in "biuf" for labels in (truth, predicted)):
            truth, predicted = (np.array(list(map(class_name, labels))) for labels in (truth, predicted))
        return float(accuracy_score(truth, predicted, sample_weight=sample_weight))

    def save(self, folder: str | Path) -> Path:
        """Writes an ordinary run into the new or empty `folder`, for the commands or for `open`."""
        check_is_fitted(self)
        folder = Path(folder).expanduser()
        with files.writing(folder):
            if folder.exists() and any(folder.iterdir()):
                raise InputError(f"{folder}: is not empty; choose another folder")
        self._run.write(folder)
        labels = [label.item() if isinstance(label, np.generic) else label for label in self.classes_]
        if not all(type(label) in (bool, int, float) for label in labels):
            labels = list(map(class_name, self.classes_))
        files.write_json(folder / NOTES, {"labels": labels, "axes": self.axes_})
        return folder

    @classmethod
    def open(cls, folder: str | Path, *, axes: StatedAxes = None, device: str = "auto") -> Self:
        """A fitted classifier from a run folder, or from a series of runs as their ensemble.

        Labels that were numbers or booleans at `save` come back as such, and any others as text.
        """
        folder = Path(folder).expanduser().absolute()
        run = HeldRun.read(folder)
        with run.predictor(device) as predictor:
            if predictor.tasks[0].timeline:
                raise InputError(f"{folder}: is a timeline run, which labels recordings; use training.SlidingWindow")
            labels, saved_axes = sorted(predictor.classes), {}
        if (path := folder / NOTES).exists():
            notes = files.read_json(path)
            with files.blaming(path, LookupError, TypeError, what="damaged"):
                if not set(labels) <= set(map(class_name, notes["labels"])):
                    raise InputError(f"{path}: its labels are not the run's classes")
                labels, saved_axes = notes["labels"], notes["axes"]
        recipe = folder / next(name for name in run.contents if name.endswith(RECIPE))
        opened = cls(str(recipe), axes=axes or saved_axes or None, device=device)
        return opened._hold(run, np.array(labels), stated_axes(opened.axes), device)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = self.axes == "T"
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        return tags

    def _hold(self, run: HeldRun, classes: np.ndarray, axes: dict[str, str], device: str) -> Self:
        self._run, self._device, self.classes_, self.axes_ = run, device, classes, axes
        self.metrics_ = json.loads(run.contents.get(METRICS, "{}"))
        return self

    def _recipe(self, modalities: set[str]) -> Recipe:
        source = self.recipe
        if source == "auto":
            source = "maformer" if modalities == {"skeleton"} else "ucfformer"
        if not isinstance(self.settings, Mapping | None):
            raise InputError(f"settings must be a dict such as {{'input.mirror': 0.5}}, not {self.settings!r}")
        seed = self.random_state
        parameters = {
            "epochs": self.epochs,
            "batch_size": self.batch_size,
            "optimizer.lr": self.learning_rate,
            "data.layout": self.layout,
            "data.channels": self.channels,
            "device": None if self.device is None else str(self.device),
            "seed": seed.randint(2**31) if isinstance(seed, np.random.RandomState) else seed,
        }
        keys: dict[str, Any] = flatten(self.settings or {})
        keys |= {key: value for key, value in parameters.items() if value is not None}
        if idle := sorted(keys.keys() & flatten(_FIXED).keys()):
            raise InputError(
                f"settings: '{idle[0]}' does not apply, as fit trains on all of X, as clips, and writes no files"
            )
        changes: dict[str, Any] = _FIXED
        for dotted, value in keys.items():
            for key in reversed(dotted.split(".")):
                value = {key: value}
            changes = merge(changes, value)
        return (source if isinstance(source, Recipe) else load_recipe(source)).with_changes(changes)

    def _judge(self, X: Any) -> list[Prediction]:
        check_is_fitted(self)
        with _reworded(), self._run.predictor(str(self.device or self._device)) as predictor:
            return predictor.predict_many(raw_clips(clips_in(X), self.axes_, predictor.modalities))


@contextmanager
def _reworded() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        message = str(error)
        for pattern, replacement in _REWORDED.items():
            message = re.sub(pattern, replacement, message)
        raise InputError(message) from None
