"""Runs the small predictor on made-up raw clips, in a process without our libraries, and compares it with `predict`."""

import json
import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastfusion.data import ClipFormat
from fastfusion.errors import InputError
from fastfusion.inference.deploy.runtime import recorded
from fastfusion.inference.predictor import Predictor
from fastfusion.inference.timelines.segmenter import segmenter_of
from fastfusion.inference.window_reader import WindowReader
from fastfusion.tasks.base import Task

Call = tuple[dict[str, np.ndarray], dict[str, np.ndarray]]
"""A clip and its times, each by modality."""

_SCRIPT = """
import json, pickle, sys
sys.modules.update(dict.fromkeys(["fastfusion", "torch", "scipy", "pandas", "sklearn", "onnx"]))
sys.path.insert(0, sys.argv[1])
from written import Predictor
predictor = Predictor(sys.argv[2])
results = []
for clip, times in pickle.load(sys.stdin.buffer):
    {each}
print(json.dumps(results))
"""
_RESULT = 'results.append(predictor.result("", clip, times))'
_WHOLE = """found = predictor.predict(clip, times)
    results.append([list(found.probabilities.values()), found.reason])"""
_WINDOWS = """segmenter, timeline = predictor.prepare("", clip, times)
    steps = segmenter.steps(timeline, 0, timeline.length)
    results.append([steps.probabilities.tolist(), steps.reasons])"""
_USUAL_LENGTH = 40
_SMALLEST = 1e-300  # probability


def run_alone(source: str, model: bytes, calls: Sequence[Call], each: str = _RESULT) -> list[Any]:
    with tempfile.TemporaryDirectory(prefix="fastfusion-") as folder:
        Path(folder, "written.py").write_text(source, encoding="utf-8")
        Path(folder, "model.onnx").write_bytes(model)
        command = [sys.executable, "-P", "-c", _SCRIPT.format(each=each), folder, str(Path(folder, "model.onnx"))]
        process = subprocess.run(command, input=pickle.dumps(calls), capture_output=True, check=False)
    if process.returncode:
        cause = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(f"the small predictor fails its check ({cause}); nothing was written")
    return json.loads(process.stdout)


def check_predictor(source: str, model: bytes, predictor: Predictor, tolerance: float) -> float:
    """The largest error in a log-probability. `tolerance` is a share of the logits' range, or of 1."""
    readers = {modality: task for task in predictor.tasks for modality in task.plain_inputs()}
    timeline = predictor.tasks[0].timeline
    needs = [task.modalities for task in predictor.tasks] + ([[WindowReader(predictor, None).main]] if timeline else [])
    calls = [call for call in _calls(readers) if all(call[0].keys() & modalities for modalities in needs)]
    clips = [{m: recorded("", m, clip[m], times.get(m), readers[m].format) for m in clip} for clip, times in calls]
    with warnings.catch_warnings(action="ignore"):  # of a modality that is withheld
        expected = [_windows(predictor, clip) if timeline else _whole(predictor, clip) for clip in clips]
    worst = 0.0
    for found, wanted in zip(run_alone(source, model, calls, _WINDOWS if timeline else _WHOLE), expected, strict=True):
        if found[1] != wanted[1]:
            raise InputError("the small predictor differs from `predict` in the clips it refuses; nothing was written")
        ours, theirs = (np.log(np.fmax(probabilities, _SMALLEST)) for probabilities, _ in (found, wanted))
        worst = max(worst, error := float(np.abs(ours - theirs).max()))
        if not error <= tolerance * max(1.0, np.ptp(theirs, axis=-1).max()):
            raise InputError(
                f"the small predictor differs from `predict` by {error:.3g} in a log-probability; nothing was written"
            )
    return worst


def _whole(predictor: Predictor, clip: dict[str, Any]) -> tuple[Any, Any]:
    prediction = predictor.predict(clip)
    return list(prediction.probabilities.values()), prediction.reason


def _windows(predictor: Predictor, recording: dict[str, Any]) -> tuple[Any, Any]:
    """What the decoder is given. Its segments could differ through a mere tie."""
    reader = WindowReader(predictor, None)
    timeline = reader.read(recording)
    steps = segmenter_of(reader).steps(timeline, 0, timeline.length)
    return steps.probabilities, steps.reasons


def _calls(readers: dict[str, Task]) -> Iterator[Call]:
    """Of the usual length, far shorter and far longer; with gaps and a second person; with a clock; and in parts."""
    random = np.random.default_rng(0)
    usual = {m: task.facts.get("clip_lengths", {}).get(m, _USUAL_LENGTH) for m, task in readers.items()}

    def clip(share: float, *, flawed: bool = False) -> dict[str, np.ndarray]:
        lengths = {m: max(round(share * length), 8 if flawed else 2) for m, length in usual.items()}
        return {m: made_up(m, task.format, lengths[m], flawed, random) for m, task in readers.items()}

    yield from ((clip(share), {}) for share in (1, 0.1, 3.3))
    yield clip(1.4, flawed=True), {}
    timed, main = clip(2, flawed=True), next(iter(readers))
    form, counts = readers[main].format, {m: part.shape[-3 if m == "skeleton" else 0] for m, part in timed.items()}
    seconds = 0.4 * counts[main] / ((form.frame_rate or 30) if main == "skeleton" else form.inertial_rate)
    yield timed, {m: (np.arange(n) + random.uniform(0, 0.3, n)) * seconds / n for m, n in counts.items()}
    if len(readers) > 1:
        yield from (({modality: part}, {}) for modality, part in clip(1).items())


def made_up(modality: str, form: ClipFormat, length: int, flawed: bool, random: np.random.Generator) -> np.ndarray:
    """Smooth motion in the run's format."""
    shape = (2, 1, form.body.joints, len(form.channels)) if modality == "skeleton" else (1, form.inertial_channels)
    moments = np.linspace(0, 1, length).reshape(-1, *[1] * (len(shape) // 2))
    swing = np.sin(moments * random.uniform(2, 9, shape) + random.uniform(0, 6, shape))
    values = (0.3 * random.normal(size=shape) + 0.1 * swing).astype(np.float32)
    if modality == "inertial":
        values[3:5, 0] = np.nan if flawed else values[3:5, 0]
        return values
    values[..., form.axes :] = (0.8 + 0.1 * swing[..., form.axes :]) * form.full_confidence
    if flawed:
        values[0, 3:5, -1] = values[1, : length // 2] = np.nan
    return values if flawed else values[0]
