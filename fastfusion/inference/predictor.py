"""Labels for raw clips."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from fastfusion import data
from fastfusion.errors import InputError
from fastfusion.inference.classifier import Ensemble
from fastfusion.runs.folder import open_runs
from fastfusion.runtime.hardware import Precision, choose_device, choose_dtype

RawClip = str | Path | np.ndarray | Mapping[str, Any]
"""A file or an array, or one for each modality: `{"skeleton": ..., "inertial": ...}`."""

# Clips are read this many at a time, which bounds memory.
CHUNK = 256


@dataclass(frozen=True)
class Prediction:
    label: str
    probabilities: dict[str, float]

    @property
    def confidence(self) -> float:
        return self.probabilities[self.label]


class Predictor:
    """Loads one run, or several as an ensemble, and labels clips exactly as `evaluate` does.

    Batch norm is folded into the convolutions, and on a GPU single clips replay a CUDA graph. In float32 a clip's
    probabilities do not depend on the other clips of a call. `precision="auto"` is faster on a GPU.
    """

    def __init__(self, *runs: str | Path, device: str = "auto", precision: Precision = "float32") -> None:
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
        return [
            Prediction(self.classes[row.argmax()], dict(zip(self.classes, row.tolist(), strict=True)))
            for row in self.probabilities(clips)
        ]

    def probabilities(self, clips: Iterable[RawClip]) -> np.ndarray:
        """[clips, classes]."""
        clips = [clips] if isinstance(clips, str | Path | Mapping) else list(clips)
        self.notes = []
        logits = np.empty((len(clips), len(self.classes)))
        for start in range(0, len(clips), CHUNK):
            logits[start : start + CHUNK] = self._logits([self.by_modality(c) for c in clips[start : start + CHUNK]])
        return softmax(logits, axis=1)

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

    def _logits(self, clips: list[dict[str, Any]]) -> np.ndarray:
        read: dict[tuple[data.ClipFormat, tuple[str, ...]], data.Clips] = {}
        logits = []
        for member in self.ensemble.members:
            clip_format, modalities = key = member.task.format, member.task.modalities
            if key not in read:
                own = [{modality: clip[modality] for modality in modalities if modality in clip} for clip in clips]
                if not all(own):
                    raise InputError(f"each clip needs at least one of {', '.join(modalities)}")
                read[key] = data.read_clips(own, clip_format)
                self.notes = list(dict.fromkeys([*self.notes, *read[key].notes]))
            logits.append(member.logits(member.feed(read[key]), np.arange(len(clips))))
        return self.ensemble.combine(logits)
