"""From a long recording, or from live frames, to a prediction for each of its windows."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fastfusion import data
from fastfusion.data.cleaning.timing import SAME_RATE
from fastfusion.data.formats.durations import check_durations
from fastfusion.data.loading.single import read_raw
from fastfusion.errors import InputError
from fastfusion.inference.predictor import NOBODY, Prediction, Predictor, RawClip
from fastfusion.inference.windows import TIMED, Rates, Tick, Timeline


class WindowReader:
    """`fps` is the rate of whatever has no clock."""

    def __init__(self, predictor: Predictor, fps: float | None) -> None:
        self.predictor, self._given_fps = predictor, fps
        self._tasks = {modality: task for task in predictor.tasks for modality in task.modalities}
        self.main = next((modality for modality in TIMED if modality in self._tasks), "")
        if not self.main:
            raise InputError("a sliding window needs a run that reads skeletons or inertial data")
        if len({task.format.inertial_rate for task in predictor.tasks if "inertial" in task.modalities}) > 1:
            raise InputError("a sliding window needs runs that have the same data.inertial_rate")
        self.task = self._tasks[self.main]
        self.rates = Rates.of(self.task.format, self.main, fps)
        self.notes: list[str] = []  # on the windows of the latest call of `predict`

    def read(self, recording: RawClip) -> Timeline:
        given = self.predictor.by_modality(recording)
        tracks = {m: getattr(read_raw({m: part}, self._tasks[m].format), m) for m, part in given.items()}
        if self.main not in tracks:
            raise InputError(f"a sliding window needs the recording's {self.main}")
        check_durations(data.RawClip(**tracks))
        return Timeline.of(tracks, self.main, self.rates.fps)

    def ticks(self, frame: np.ndarray | Mapping[str, Any] | None) -> list[Tick]:
        """One for a frame with a skeleton, and one for each sample of a sensor that sets the time."""
        given = self.predictor.by_modality(frame if isinstance(frame, Mapping) else {self.main: frame})
        parts = {m: self._copy(m, part) for m, part in given.items() if part is not None and np.size(part)}
        if self.main == "inertial" and given.get("inertial") is not None:
            return [{"inertial": sample[None]} for sample in parts.get("inertial", ())]
        return [parts]

    def predict(self, clips: list[dict[str, Any]]) -> list[Prediction]:
        notes = []

        def judge(usable: list[dict[str, Any]]) -> list[Prediction]:
            predictions = self.predictor.judge(usable, self.rates.training)
            notes.append(self.predictor.notes)
            return predictions

        predictions = judge_windows(clips, judge, [task.modalities for task in self.predictor.tasks], self.main)
        self.notes = notes[0]  # a later call only repeats some windows
        return predictions

    def notes_on(self, timeline: Timeline, of_windows: list[str]) -> list[str]:
        """Windows overlap, so only cleaning the whole recording counts each mended value once."""
        notes = of_windows
        with contextlib.suppress(InputError):
            notes = self.predictor.repairs(dict(timeline.tracks), self.rates.training)
        return list(dict.fromkeys([*notes, *self._clock_notes(timeline)]))

    def _clock_notes(self, timeline: Timeline) -> Iterator[str]:
        if timeline.clock is None or math.isclose(timeline.rate, self.rates.fps, rel_tol=SAME_RATE):
            return
        if self.main == "skeleton" and not self.rates.known:
            yield (
                f"The recording has {timeline.rate:g} frames a second. The run does not know its training clips' "
                f"rate, and takes it to be {self.rates.fps:g}; if it was another, give that as fps."
            )
        elif self._given_fps:
            yield "The recording has a clock of its own, so fps does not apply."

    def _copy(self, modality: str, part: Any) -> np.ndarray:
        """Cameras reuse their buffers, and a wrong frame is refused now instead of spoiling a whole window."""
        if modality not in TIMED:
            raise InputError(f"live frames can be {' or '.join(TIMED)}, not {modality}")
        form = self._tasks[modality].format
        expected = (form.body.joints, len(form.channels)) if modality == "skeleton" else (form.inertial_channels,)
        array = np.array(part, dtype=np.float32, ndmin=1 + len(expected))
        if array.shape[1:] != expected:
            raise InputError(f"a {modality} frame must end in the shape {expected}, not {np.shape(part)}")
        return array


def judge_windows(
    clips: list[dict[str, Any]],
    judge: Callable[[list[dict[str, Any]]], list[Prediction]],
    needs: Sequence[Sequence[str]],
    main: str,
) -> list[Prediction]:
    """A window gets no probabilities unless it has a modality from each of `needs`."""
    usable = [all(clip.keys() & modalities for modalities in needs) for clip in clips]
    judged = iter(judge(list(itertools.compress(clips, usable))))
    empty = "most frames show nobody" if main == "skeleton" else "most samples are missing"
    predictions = [next(judged) if is_usable else Prediction(None, {}, empty) for is_usable in usable]
    # Where cleaning finds nobody, the other modalities may still tell.
    for row in (row for row, prediction in enumerate(predictions) if prediction.reason == NOBODY):
        others = {modality: part for modality, part in clips[row].items() if modality != "skeleton"}
        (predictions[row],) = judge_windows([others], judge, needs, main)
    return predictions
