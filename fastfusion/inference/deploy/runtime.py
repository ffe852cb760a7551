"""The small predictor's own code. `export` copies it out, with the steps of cleaning and sampling that it names."""

import argparse
import dataclasses
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnxruntime

from fastfusion.data.cleaning.inertial import inertial_steps
from fastfusion.data.cleaning.skeleton import skeleton_steps
from fastfusion.data.cleaning.steps import clean
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.recording import NoBodyError, Recording, user_array
from fastfusion.data.formats.durations import check_clocks
from fastfusion.data.formats.signals import Signal, combine
from fastfusion.data.loading.notes import anomalies
from fastfusion.errors import InputError
from fastfusion.inference.predictor import NOBODY, Prediction
from fastfusion.tasks.profile import ClipJudge

Arrays = np.ndarray | Mapping[str, np.ndarray]
Functions = Mapping[str, Callable[..., np.ndarray]]

PLAN = "predictor"  # the key in the model's metadata
BATCH = 16


def recorded(origin: str, modality: str, values: Any, times: Any, form: ClipFormat) -> Recording:
    """An array as a file of it would be read. `times` are in seconds, or None."""
    try:
        values = np.asarray(values)
    except ValueError:
        raise InputError(f"{origin}: the frames of its {modality} differ in shape; fill them up with NaN") from None
    if values.dtype.kind not in "fiu":
        raise InputError(f"{origin}: its {modality} must be an array of numbers")
    part = (
        user_array(origin, values) if modality == "skeleton" else Signal.of_array(origin, values, form.sensor_columns)
    )
    if times is not None:
        times, count = np.asarray(times, np.float64), part.frames if isinstance(part, Recording) else len(part.values)
        if times.shape != (count,) or not np.isfinite(times).all():
            raise InputError(f"{origin}: its {modality} needs {count} finite times, one for each frame or sample")
        part = dataclasses.replace(part, times=times)
    return part if isinstance(part, Recording) else combine([part], form.inertial_rate)


class Member:
    """How one run of the model reads a clip. The names of its inputs end in `suffix`."""

    def __init__(self, plan: Mapping[str, Any], functions: Functions) -> None:
        self.suffix, self.modalities = plan["suffix"], plan["modalities"]
        self.format, self.profile = ClipFormat.from_dict(plan["format"]), ClipJudge(plan["profile"])
        self.samplers = {m: partial(functions[name], **settings) for m, (name, settings) in plan["inputs"].items()}

    def read(self, origin: str, clip: Mapping[str, Any], times: Mapping[str, Any]) -> dict[str, Recording]:
        parts = {m: recorded(origin, m, clip[m], times.get(m), self.format) for m in self.samplers if m in clip}
        if not parts:
            raise InputError(f"{origin}: needs at least one of {', '.join(self.samplers)}")
        check_clocks(parts.values())
        return parts

    def prepare(
        self, parts: Mapping[str, Recording], repairs: Counter[str], notes: list[str], window_rate: float | None
    ) -> tuple[dict[str, np.ndarray], str | None]:
        """The clip's inputs, and the reason to give it no label, if there is one."""
        form = (
            dataclasses.replace(self.format, frame_rate=window_rate)
            if window_rate and not self.format.frame_rate
            else self.format
        )
        steps = {"skeleton": skeleton_steps, "inertial": inertial_steps}
        cleaned = {modality: clean(part, steps[modality](form), repairs) for modality, part in parts.items()}
        cleaned, reason, note = self.profile.judge(cleaned, form, any_length=window_rate is not None)
        notes += filter(None, [note])
        inputs = {modality: self.samplers[modality](values, self.format) for modality, values in cleaned.items()}
        inputs["mask"] = np.array([modality in cleaned for modality in self.modalities])
        return {name + self.suffix: values for name, values in inputs.items()}, reason


class OnnxPredictor:
    """Labels raw clips as `fastfusion predict` does.

    `model` is the .onnx file, if it does not lie beside this one. `options` go to `onnxruntime.InferenceSession`.
    """

    model: ClassVar[Path]
    stamp: ClassVar[str]
    functions: ClassVar[Functions]

    def __init__(self, model: str | Path | None = None, **options: Any) -> None:
        if not (path := Path(model or self.model)).is_file():
            raise InputError(f"{path}: no such model")
        self.session = onnxruntime.InferenceSession(str(path), **{"providers": ["CPUExecutionProvider"]} | options)
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.plan = json.loads(metadata.get(PLAN, "{}"))
        if self.plan.get("stamp") != self.stamp:
            raise InputError(f"{path}: was not exported together with this predictor; export the run again")
        self.classes = tuple(json.loads(metadata["classes"]))
        self.members = [Member(plan, self.functions) for plan in self.plan["members"]]
        self.modalities = tuple(dict.fromkeys(modality for member in self.members for modality in member.samplers))
        self.notes: list[str] = []  # what was mended in the clips of the latest call

    def predict(self, clip: Arrays, times: Arrays | None = None) -> Prediction:
        """A skeleton is [T,V,C] or [P,T,V,C], and sensor data [T,C], both as recorded. A clip of several modalities
        is `{"skeleton": ..., "inertial": ...}`. With `times` [T] in seconds, it is brought to the training rate."""
        return self.predict_many([clip], [times])[0]

    def predict_many(self, clips: Iterable[Arrays], times: Iterable[Arrays | None] | None = None) -> list[Prediction]:
        clips = [clips] if isinstance(clips, Mapping) else list(clips)
        clocks = [None] * len(clips) if times is None else list(times)
        if len(clocks) != len(clips):
            raise InputError(f"there are {len(clips)} clips, but times for {len(clocks)}")
        return self.judge(
            self.read(f"clip {number}", *pair) for number, pair in enumerate(zip(clips, clocks, strict=True))
        )

    def read(self, origin: str, clip: Arrays, times: Arrays | None) -> list[dict[str, Recording]]:
        """The clip as each member reads it."""
        parts, clocks = self._by_modality(clip), self._by_modality(times)
        return [member.read(origin, parts, clocks) for member in self.members]

    def judge(self, clips: Iterable[list[dict[str, Recording]]], window_rate: float | None = None) -> list[Prediction]:
        """`predict_many`, for clips that are read. With `window_rate`, the training rate, they are windows."""
        predictions, notes, repairs = list[Prediction](), list[str](), [Counter[str]() for _ in self.members]
        batch: list[tuple[dict[str, np.ndarray], str | None]] = []
        for clip in clips:
            try:
                shares = zip(self.members, clip, repairs, strict=True)
                each = [member.prepare(parts, own, notes, window_rate) for member, parts, own in shares]
            except NoBodyError:
                each = [({}, NOBODY)]
            inputs = {name: values for own, _ in each for name, values in own.items()}
            batch.append((inputs, next((reason for _, reason in each if reason), None)))
            if len(batch) == BATCH:
                predictions += self._run(batch)
                batch = []
        self.notes = list(dict.fromkeys([*(note for own in repairs for note in anomalies(+own)), *notes]))
        return predictions + self._run(batch)

    def _run(self, batch: list[tuple[dict[str, np.ndarray], str | None]]) -> list[Prediction]:
        logits, seen = np.zeros((len(batch), len(self.classes))), [row for row, clip in enumerate(batch) if clip[0]]
        if seen:
            feed = {}
            for wanted in self.session.get_inputs():
                absent = np.zeros(wanted.shape[1:], np.float32)
                feed[wanted.name] = np.stack([batch[row][0].get(wanted.name, absent) for row in seen])
            (logits[seen],) = self.session.run(None, feed)
        if not np.isfinite(logits).all():
            raise InputError("the model's output is not finite")
        weights = np.exp(logits - logits.max(1, keepdims=True))
        return [
            Prediction(
                None if reason else self.classes[row.argmax()],
                dict(zip(self.classes, row.tolist(), strict=True)),
                reason,
            )
            for row, (_, reason) in zip(weights / weights.sum(1, keepdims=True), batch, strict=True)
        ]

    def _by_modality(self, given: Arrays | None) -> dict[str, Any]:
        """A bare array is of the main modality."""
        parts = given if isinstance(given, Mapping) else {self.modalities[0]: given}
        parts = {modality: part for modality, part in parts.items() if part is not None}
        for modality in parts:
            if modality not in self.modalities:
                raise InputError(f"this predictor reads {', '.join(self.modalities)}, not '{modality}'")
        return parts

    def result(self, origin: str, clip: Arrays, times: Arrays | None = None) -> dict[str, Any]:
        """What the command prints for a file."""
        (prediction,) = self.judge([self.read(origin, clip, times)])
        return {key: value for key, value in vars(prediction).items() if value or key != "reason"}

    @classmethod
    def main(cls) -> None:
        parser = argparse.ArgumentParser(description="Prints the labels of clips as JSON.")
        parser.add_argument("files", nargs="+", help="a clip as .npy, or as .npz with an array for each modality")
        files = parser.parse_args().files
        try:
            predictor = cls()
            results = [{"file": file, **predictor.result(file, _load(file))} for file in files]
        except InputError as error:
            parser.exit(2, f"error: {error}\n")
        print(json.dumps(results, indent=2))


def _load(file: str) -> Arrays:
    try:
        loaded = np.load(file)
        return dict(loaded) if isinstance(loaded, Mapping) else loaded
    except Exception as error:  # NumPy and zipfile have many for a damaged file
        raise InputError(
            f"{file}: {getattr(error, 'strerror', None) or 'is no .npy or .npz file of numbers'}"
        ) from None
