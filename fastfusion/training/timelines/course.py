"""A timeline run's way through training: its plan and windows before the loop, its decoder and scores after it."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastfusion.data import Dataset
from fastfusion.errors import InputError
from fastfusion.files import counted
from fastfusion.inference.predictor import Predictor
from fastfusion.inference.timelines.evaluation import TimelineEvaluation, evaluate_timelines
from fastfusion.inference.timelines.live import USUAL_DELAY
from fastfusion.inference.timelines.segmenter import segmenter_of
from fastfusion.inference.timelines.truth import Truth, read_truth
from fastfusion.inference.window_reader import WindowReader
from fastfusion.inference.windows import TIMED, Length, Rates
from fastfusion.recipes.recipe import Recipe, TimelineSettings
from fastfusion.runs.folder import Run
from fastfusion.runs.selection import Selection, Split
from fastfusion.runtime.distributed import World
from fastfusion.tasks import task_class
from fastfusion.tasks.timeline import TimelinePlan, states_of
from fastfusion.training.timelines.decoding import choose_decoding, learn_decoding
from fastfusion.training.timelines.lessons import draw_windows

_WINDOW_IN_ACTIONS = 1.5  # of the shortest kind
_WINDOW_SECONDS = (1.0, 5.0)
_STEPS_IN_WINDOW = 11
_NEARLY_ALL = 0.99
_MAYBE_IDLE = ("0", "-1", "-")


class Course:
    """`dataset` has the labelled spans as its clips. Those decide the split, as they do for a run on clips.

    Attributes:
        task: whose classes are the decoder's states.
        windows: what the loop trains on.
    """

    def __init__(self, recipe: Recipe, dataset: Dataset, lender: Run | None) -> None:
        self._recipe, self.dataset = recipe, dataset
        self._actions = [name for name in dataset.classes if not recipe.timeline.is_idle(name)]
        self._modalities = [modality for modality in TIMED if modality in dataset.modalities]
        if "rgb" in (recipe.data.modalities or ()) or not self._modalities:
            raise InputError(f"{dataset.origin}: a timeline reads skeletons and inertial data, and no video")
        self._rates = rates = Rates.of(dataset.format, self._modalities[0], None)
        self._truths = truths = self._read("train")
        if not any(len(truth.actions) for truth in truths):
            raise InputError(f"{dataset.origin}: every training label is one of timeline.idle, so no action is left")
        self._check_labels()
        # Read now, so that a fault in them does not show only after the training.
        self._validation = self._read("val")
        if recipe.test:
            self._read("test")
        window, stride = self._lengths(lender.task.timeline if lender else None)
        plan = TimelinePlan(self._actions, window, stride, {})
        self.windows = windows = draw_windows(recipe, dataset, truths, rates, plan)
        decoding = learn_decoding(truths, rates, len(self._actions), stride, windows.labels[windows.splits["train"]])
        self.task = task_class(recipe.task).for_dataset(recipe, windows, np.arange(len(windows)), lender)
        self._keep(dataclasses.replace(plan, decoding=decoding))

    def notes(self) -> list[str]:
        seconds, busy = self._seconds()
        idle = [name for name in self.dataset.classes if name not in self._actions]
        notes = [
            f"Learning a timeline from {counted(len(self._truths), 'recording')} of {seconds / 60:,.1f} minutes, of "
            f"which {1 - busy / seconds:.0%} is idle, in windows of {self._plan.window} frames with a stride of "
            f"{self._plan.stride}. Each labelled span counts as a clip above."
        ]
        if idle:
            notes.append(f"These labels mean idle time, as timeline.idle says: {', '.join(idle)}.")
        if busy > _NEARLY_ALL * seconds:
            notes.append("Hardly any time is idle. If a label stands for idle time, list it in timeline.idle.")
        return notes + ["A timeline does not read the videos."] * ("rgb" in self.dataset.modalities)

    def choose_decoding(self, run: Run, world: World) -> dict[str, Any]:
        """Puts the choice in the task, and returns what metrics.json says of the timeline."""
        truths = self._validation or self._truths
        segmenter = segmenter_of(WindowReader(_predictor(run, world), None))
        decoding = world.on_leader(lambda: choose_decoding(segmenter, truths))
        self._keep(dataclasses.replace(self._plan, decoding=decoding))
        window, stride = self._plan.window / self._rates.training, self._plan.stride / self._rates.training
        return {
            "window": window,
            "stride": stride,
            "delay": USUAL_DELAY * window,
            "decoding": {key: value for key, value in decoding.items() if not isinstance(value, list)},
            "chosen_on": "validation" if self._validation else "train",
        }

    def evaluate(self, run: Run, split: Split, world: World) -> TimelineEvaluation:
        return evaluate_timelines(_predictor(run, world), Selection.of_split(self.dataset, split), world)

    def _seconds(self) -> tuple[float, float]:
        """Of the training recordings, and of the actions in them."""
        seconds = sum((truth.last - truth.first) / truth.timeline.rate for truth in self._truths)
        return seconds, sum(np.diff(truth.bounds).sum() / truth.timeline.rate for truth in self._truths)

    def _check_labels(self) -> None:
        origin, (seconds, busy) = self.dataset.origin, self._seconds()
        if twice := [state for state, count in Counter(states_of(self._actions)).items() if count > 1]:
            raise InputError(f"{origin}: a timeline needs the name '{twice[0]}' for a state; rename that label")
        if busy > _NEARLY_ALL * seconds and self._recipe.timeline.idle == TimelineSettings.idle:
            for label in (label for label in _MAYBE_IDLE if label in self._actions):
                raise InputError(
                    f"{origin}: no time is idle, unless the label {label} means that. "
                    f"If it does, add --set timeline.idle={label}, and otherwise --set timeline.idle=[]"
                )

    def _keep(self, plan: TimelinePlan) -> None:
        self._plan, self.task.facts["timeline"] = plan, dataclasses.asdict(plan)

    def _read(self, side: str) -> Sequence[Truth]:
        if not len(clips := self.dataset.splits[side]):
            return []
        return read_truth(self._recipe, self.dataset, clips, self._actions, self._modalities, self._rates.fps)

    def _lengths(self, lent: TimelinePlan | None) -> tuple[int, int]:
        """The window and the stride. One window must show the shortest kind of action whole, with both its ends."""
        settings, rate = self._recipe.timeline, self._rates.training
        if settings.window is not None:
            window = Length.parse("'timeline.window'", settings.window).frames(rate)
        elif lent:
            window = lent.window
        else:
            lengths = np.concatenate([np.diff(t.bounds)[:, 0] / self._rates.pace(t.timeline) for t in self._truths])
            actions = np.concatenate([truth.actions for truth in self._truths])
            shortest = min(np.median(lengths[actions == action]) for action in np.unique(actions))
            window = float(np.clip(_WINDOW_IN_ACTIONS * shortest, *np.multiply(_WINDOW_SECONDS, rate)))
            window = max(window, _STEPS_IN_WINDOW)  # at a low rate, a few frames would show no movement
        stride = window / _STEPS_IN_WINDOW
        if settings.stride is not None:
            stride = Length.parse("'timeline.stride'", settings.stride).frames(rate)
        window, stride = round(window), max(round(stride), 1)
        if window < 3 * stride:
            raise InputError(f"'timeline.window' must be at least three strides, not {window} frames beside {stride}")
        if window > (longest := max((t.last - t.first) / self._rates.pace(t.timeline) for t in self._truths)) * 2:
            raise InputError(f"'timeline.window' is {window:,} frames, and the longest recording has {longest:,.0f}")
        return window, stride


def _predictor(run: Run, world: World) -> Predictor:
    return Predictor(run, device=str(world.device))
