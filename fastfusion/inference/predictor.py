"""Labels for raw clips."""

import dataclasses
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from fastfusion import data
from fastfusion.data.loading import notes as wording
from fastfusion.errors import InputError
from fastfusion.inference.classifier import Ensemble, first_reasons, without_label
from fastfusion.runs.folder import Run, open_runs
from fastfusion.runtime.hardware import Precision, choose_device, choose_dtype

RawClip = str | Path | np.ndarray | Mapping[str, Any]
"""A file or an array, or one for each modality: `{"skeleton": ..., "inertial": ...}`."""

# Clips are read this many at a time, which bounds memory.
CHUNK = 256
NOBODY = "no body is seen"


@dataclass(frozen=True)
class Prediction:
    """Where the run cannot judge the clip, `label` is None, `reason` says why, and `probabilities` mean little."""

    label: str | None
    probabilities: dict[str, float]
    reason: str | None = None

    @property
    def confidence(self) -> float:
        return 0.0 if self.label is None else self.probabilities[self.label]


class Predictor:
    """Loads one run, or several as an ensemble, and labels clips exactly as `evaluate` does.

    Batch norm is folded into the convolutions, and on a GPU single clips replay a CUDA graph. In float32 a clip's
    probabilities do not depend on the other clips of a call. `precision="auto"` is faster on a GPU.
    """

    def __init__(self, *runs: str | Path | Run, device: str = "auto", precision: Precision = "float32") -> None:
        chosen = choose_device(device)
        self.ensemble = Ensemble(open_runs(runs), chosen, choose_dtype(precision, chosen))
        self.classes = self.ensemble.classes
        self.notes: list[str] = []  # what was mended in the clips of the latest call
        self.tasks = [member.task for member in self.ensemble.members]
        self.modalities = tuple(dict.fromkeys(modality for task in self.tasks for modality in task.modalities))

    def predict(self, clip: RawClip) -> Prediction:
        """A skeleton array is [T,V,C] or [P,T,V,C] and an inertial one [T,C], both as recorded."""
        return self.predict_many([clip])[0]

    def predict_many(self, clips: Iterable[RawClip]) -> list[Prediction]:
        if self.tasks[0].timeline:
            raise InputError("this run was trained with --timeline; give whole recordings to a SlidingWindow")
        clips = [clips] if isinstance(clips, str | Path | Mapping) else clips
        return self.judge([self.by_modality(clip) for clip in clips])

    def probabilities(self, clips: Iterable[RawClip]) -> np.ndarray:
        """[clips, classes]. An array cannot hold a reason, so clips that would get no label raise a warning."""
        predictions = self.predict_many(clips)
        if summary := without_label([prediction.reason for prediction in predictions], "clip"):
            warnings.warn(summary, stacklevel=2)
        return np.reshape([list(p.probabilities.values()) for p in predictions], (-1, len(self.classes)))

    def by_modality(self, clip: RawClip) -> dict[str, Any]:
        """A bare array is of the main modality. So is a bare file, unless the run reads several and it is another's."""
        if isinstance(clip, str | Path) and len(self.modalities) > 1:
            clip = {data.modality_of(clip): clip}
        elif not isinstance(clip, Mapping):
            clip = {self.modalities[0]: clip}
        for modality in clip:
            if modality not in self.modalities:
                raise InputError(f"this run reads {', '.join(self.modalities)}, not '{modality}'")
        return dict(clip)

    def judge(self, clips: list[dict[str, Any]], window_rate: float | None = None) -> list[Prediction]:
        """`predict_many`, for clips that are already by modality.

        A sliding window gives `window_rate`, the frame rate of a run that knows none. Its clips may have any length.
        """
        self.notes, counts = [], [Counter[str]() for _ in self.tasks]
        chunks = (clips[start : start + CHUNK] for start in range(0, len(clips), CHUNK))
        predictions = [prediction for chunk in chunks for prediction in self._judge(chunk, window_rate, counts)]
        self.notes = list(dict.fromkeys([*(note for own in counts for note in wording.anomalies(own)), *self.notes]))
        return predictions

    def repairs(self, clip: dict[str, Any], window_rate: float) -> list[str]:
        """The notes that `judge` would give for one clip, without running the model."""
        notes, mends = [], []
        for task, own in zip(self.tasks, self._read([clip], window_rate), strict=True):
            notes += wording.anomalies(own.anomalies)
            mends += task.profile.screen(own, np.arange(1), any_length=True)[0].notes
        return list(dict.fromkeys([*notes, *mends]))

    def _judge(
        self, clips: list[dict[str, Any]], window_rate: float | None, counts: list[Counter[str]]
    ) -> list[Prediction]:
        """Adds each member's repairs to its `counts`, and any other notes to `notes`."""
        try:
            cleaned = self._read(clips, window_rate)
        except data.NoBodyError:
            if len(clips) == 1:
                return [Prediction(None, dict.fromkeys(self.classes, 1 / len(self.classes)), NOBODY)]
            half = len(clips) // 2
            return self._judge(clips[:half], window_rate, counts) + self._judge(clips[half:], window_rate, counts)
        every, logits, reasons = np.arange(len(clips)), [], []
        for member, own, repairs in zip(self.ensemble.members, cleaned, counts, strict=True):
            mended, doubts = member.task.profile.screen(own, every, any_length=window_rate is not None)
            repairs.update(own.anomalies)
            self.notes += [note for note in mended.notes if note not in wording.anomalies(own.anomalies)]
            logits.append(member.logits(member.feed(mended), every))
            reasons.append(doubts)
        rows = softmax(self.ensemble.combine(logits).astype(np.float64), axis=1)
        return [
            Prediction(
                None if reason else self.classes[row.argmax()],
                dict(zip(self.classes, row.tolist(), strict=True)),
                reason,
            )
            for row, reason in zip(rows, first_reasons(reasons), strict=True)
        ]

    def _read(self, clips: list[dict[str, Any]], window_rate: float | None) -> list[data.Clips]:
        """The clips as each member reads them. Members that read alike share them."""
        read = {}
        for form, modalities in dict.fromkeys((task.format, task.modalities) for task in self.tasks):
            own = [{modality: clip[modality] for modality in modalities if modality in clip} for clip in clips]
            if not all(own):
                raise InputError(f"each clip needs at least one of {', '.join(modalities)}")
            timed = dataclasses.replace(form, frame_rate=window_rate) if window_rate and not form.frame_rate else form
            read[form, modalities] = data.read_clips(own, timed)
        return [read[task.format, task.modalities] for task in self.tasks]
