"""Labels with times, from a window that slides over a long recording or over frames as they arrive."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fastfusion import data
from fastfusion.errors import InputError
from fastfusion.inference.predictor import CHUNK, Prediction, Predictor, RawClip

# Time is the third axis from the end of [T,V,C] and [P,T,V,C], and the second of [T,C].
_TIME_AXIS = {"skeleton": -3, "inertial": -2}


@dataclass(frozen=True)
class Span:
    """Seconds from the first frame. `label` is None below the threshold, and if most frames show nobody."""

    start: float
    end: float
    label: str | None
    confidence: float


class SlidingWindow:
    """`window` and `stride` count frames of the skeleton, or samples of the sensor if the run reads no skeleton.

    The window defaults to the median length of the run's training clips and the stride to a quarter of it. `fps` only
    turns frames into seconds; it defaults to 30 for skeletons and to the run's rate for a sensor.
    """

    def __init__(
        self,
        predictor: Predictor,
        *,
        window: int | None = None,
        stride: int | None = None,
        fps: float | None = None,
        threshold: float = 0.5,
    ) -> None:
        self.predictor, self.threshold = predictor, threshold
        lengths = {m: n for task in predictor.tasks for m, n in task.facts["clip_lengths"].items()}
        self._clock = next((modality for modality in _TIME_AXIS if modality in lengths), "")
        if not self._clock:
            raise InputError("a sliding window needs a run that reads skeletons or inertial data")
        self.window: int = lengths[self._clock] if window is None else window
        self.stride = max(self.window // 4, 1) if stride is None else stride
        usual_rate = 30.0 if self._clock == "skeleton" else predictor.tasks[0].recipe.data.inertial_rate
        self.fps = usual_rate if fps is None else fps
        if not (self.window >= 1 and self.stride >= 1 and self.fps > 0 and 0 <= threshold <= 1):
            raise InputError("window and stride must be at least 1, fps above 0, and threshold between 0 and 1")
        self._recent: deque[dict[str, np.ndarray]] = deque(maxlen=self.window)
        self._pushed = 0

    def scan(self, recording: RawClip) -> list[Span]:
        """A span for each window. The last one ends with the recording. Modalities are aligned by relative time."""
        tracks = {
            modality: self._read(modality, raw) for modality, raw in self.predictor.by_modality(recording).items()
        }
        if self._clock not in tracks:
            raise InputError(f"a sliding window needs the recording's {self._clock}")
        frames = tracks[self._clock].shape[_TIME_AXIS[self._clock]]
        window = min(self.window, frames)
        starts = [*range(0, frames - window, self.stride), frames - window]
        spans = []
        for first in range(0, len(starts), CHUNK):
            chunk = starts[first : first + CHUNK]
            clips = [{m: _cut(m, track, s, s + window, frames) for m, track in tracks.items()} for s in chunk]
            spans += [self._span(s, s + window, p) for s, p in zip(chunk, self._predict(clips), strict=True)]
        return spans

    def push(self, frame: np.ndarray | Mapping[str, Any] | None) -> Span | None:
        """Takes the next frame, and returns a span each time that a window is complete.

        A frame is a skeleton [V,C] or [P,V,C] with each person in a steady place, or None if nobody is in view. With
        several modalities it is a mapping, whose "inertial" holds the samples [n,C] since the previous frame.
        """
        parts = self.predictor.by_modality(frame if isinstance(frame, Mapping) else {self._clock: frame})
        self._recent.append({m: self._copy(m, part) for m, part in parts.items() if part is not None and np.size(part)})
        self._pushed += 1
        start = self._pushed - self.window
        if start < 0 or start % self.stride:
            return None
        clip = {
            m: _join(m, [tick.get(m) for tick in self._recent]) for m in _TIME_AXIS if any(m in t for t in self._recent)
        }
        return self._span(start, self._pushed, self._predict([clip])[0] if clip else None)

    def _read(self, modality: str, raw: Any) -> Any:
        if modality not in _TIME_AXIS:
            return raw
        if isinstance(raw, np.ndarray):
            if raw.ndim < -_TIME_AXIS[modality]:
                raise InputError(f"a {modality} recording of shape {raw.shape} has too few dimensions")
            return raw
        task = next(task for task in self.predictor.tasks if modality in task.modalities)
        return data.read_recording(raw, task.format, modality)

    def _copy(self, modality: str, part: Any) -> np.ndarray:
        """Cameras reuse their buffers, and a wrong frame is refused now instead of spoiling a whole window."""
        if modality not in _TIME_AXIS:
            raise InputError(f"live frames can be {' or '.join(_TIME_AXIS)}, not {modality}")
        array = np.array(part, dtype=np.float32, ndmin=-_TIME_AXIS[modality])
        form = next(task.format for task in self.predictor.tasks if modality in task.modalities)
        expected = (
            (form.layout.joints, len(form.channels))
            if modality == "skeleton" and form.layout
            else (form.inertial_channels,)
        )
        if array.shape[1:] != expected:
            raise InputError(f"a {modality} frame must end in the shape {expected}, not {np.shape(part)}")
        return array

    def _predict(self, clips: list[dict[str, Any]]) -> list[Prediction | None]:
        try:
            if any("skeleton" in clip and _mostly_empty(clip["skeleton"]) for clip in clips):
                raise data.NoBodyError("too few frames show a body")
            return list(self.predictor.predict_many(clips))
        except data.NoBodyError:
            if len(clips) > 1:
                half = len(clips) // 2
                return self._predict(clips[:half]) + self._predict(clips[half:])
            others = {modality: raw for modality, raw in clips[0].items() if modality != "skeleton"}
            usable = all(others.keys() & task.modalities for task in self.predictor.tasks)
            return self._predict([others]) if usable else [None]

    def _span(self, start: int, end: int, prediction: Prediction | None) -> Span:
        confidence = prediction.confidence if prediction else 0.0
        label = prediction.label if prediction and confidence >= self.threshold else None
        return Span(start / self.fps, end / self.fps, label, confidence)


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Labelled spans that do not overlap: windows that touch are joined if they agree, and meet halfway if not."""
    merged: list[Span] = []
    for span in (span for span in spans if span.label is not None):
        if not merged or merged[-1].end < span.start:
            merged.append(span)
        elif merged[-1].label == span.label:
            merged[-1] = replace(merged[-1], end=span.end, confidence=max(merged[-1].confidence, span.confidence))
        else:
            border = (span.start + merged[-1].end) / 2
            merged[-1:] = replace(merged[-1], end=border), replace(span, start=border)
    return merged


def _mostly_empty(skeleton: np.ndarray) -> bool:
    """Whether most frames show nobody. A label would then claim more time than was seen."""
    in_frame = (np.nan_to_num(np.moveaxis(skeleton, -3, 0)) != 0).reshape(skeleton.shape[-3], -1).any(axis=1)
    return 2 * in_frame.sum() < len(in_frame)


def _cut(modality: str, track: Any, start: int, end: int, frames: int) -> Any:
    """The part of a track that lies in frames start to end, of `frames`."""
    if modality not in _TIME_AXIS:
        return data.Video(data.Source(Path(track)), start / frames, end / frames)
    length = track.shape[_TIME_AXIS[modality]]
    part = slice(start * length // frames, -(-end * length // frames))
    return track[..., part, :, :] if modality == "skeleton" else track[part]


def _join(modality: str, parts: list[np.ndarray | None]) -> np.ndarray:
    present = [part for part in parts if part is not None]
    if modality != "skeleton":
        return np.concatenate(present)
    clip = np.full((max(map(len, present)), len(parts), *present[0].shape[1:]), np.nan, dtype=np.float32)
    for frame, persons in enumerate(parts):
        if persons is not None:
            clip[: len(persons), frame] = persons
    return clip
