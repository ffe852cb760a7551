"""Writes a run as ONNX with a small predictor, after checking both against PyTorch."""

import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastfusion import files
from fastfusion.backend import use_backend
from fastfusion.errors import InputError
from fastfusion.inference.predictor import Predictor
from fastfusion.runs.folder import Run, open_runs
from fastfusion.tasks.base import Inputs, Task

# Of the largest logit, or of 1 if all are smaller.
TOLERANCE = 1e-3
TRACED_BATCH = 2
CHECKED_BATCHES = (1, 3)

Runs = str | Path | Sequence[str | Path]


class Exported(NamedTuple):
    """The largest errors in a logit and in a log-probability. A run of video alone gets no predictor."""

    model_error: float
    predictor: Path | None
    predictor_error: float


class _Network(nn.Module):
    """The weighted mean of the runs' logits. Each task is under the suffix of its inputs' names."""

    def __init__(self, tasks: Mapping[str, Task], models: Sequence[nn.Module]) -> None:
        super().__init__()
        self.tasks, self.models = tasks, nn.ModuleList(models)
        self.names = {suffix: list(task.example_inputs(1)) for suffix, task in tasks.items()}

    def forward(self, tensors: list[Tensor]) -> Tensor:
        given, total = iter(tensors), sum(task.ensemble_weight for task in self.tasks.values())
        votes = [
            task.logits(model, {name: next(given) for name in self.names[suffix]}) * (task.ensemble_weight / total)
            for (suffix, task), model in zip(self.tasks.items(), self.models, strict=True)
        ]
        return sum(votes[1:], votes[0])


def export_onnx(run: Runs, out: str | Path) -> float:
    """`export`, returning onnxruntime's largest error in a logit."""
    return export(run, out).model_error


def export(runs: Runs, out: str | Path) -> Exported:
    """Writes one run, or the ensemble of several, as `out`, with a free batch size. Beside it go the small predictor
    and the deployer's notes `out`.md. Nothing is written if the model or the predictor disagrees with PyTorch."""
    out, folders = Path(out).expanduser(), [runs] if isinstance(runs, str | Path) else runs
    if missing := [package for package in ("onnx", "onnxscript", "onnxruntime") if find_spec(package) is None]:
        raise InputError(f"export needs {', '.join(missing)}: install fastfusion with its 'export' extra")
    if out.suffix.lower() != ".onnx":
        raise InputError(f"{out}: the name must end in .onnx")
    from fastfusion.inference.deploy.check import check_predictor  # these import onnxruntime
    from fastfusion.inference.deploy.runtime import PLAN
    from fastfusion.inference.deploy.source import check_replaceable, predictor_path, small_predictor

    check_replaceable(out)
    opened = open_runs(folders)
    predictor = Predictor(*opened, device="cpu")
    tasks = {f"_{number}" * (len(opened) > 1): run.task for number, run in enumerate(opened, 1)}
    small = small_predictor(tasks, out)
    path = predictor_path(out) if small else None
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        example = _example(tasks, TRACED_BATCH)
        notes = _notes(tasks, example, path)
        metadata = {"classes": json.dumps(opened[0].task.classes), "preprocessing": notes}
        metadata |= {PLAN: json.dumps(small.plan)} if small else {}
        content = _trace(
            _Network(tasks, [run.task.for_inference(run.build_model()) for run in opened]), example, metadata
        )
        error = _check(content, tasks, opened)
    predictor_error = check_predictor(small.source, content, predictor, 2 * TOLERANCE) if small else 0.0
    with files.writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(out, content)
    files.write_atomically(notes_path(out), notes)
    if small and path:
        files.write_atomically(path, small.source)
    return Exported(error, path, predictor_error)


def notes_path(model_path: Path) -> Path:
    return model_path.with_name(model_path.name + ".md")


def _example(tasks: Mapping[str, Task], batch: int) -> Inputs:
    return {name + suffix: x for suffix, task in tasks.items() for name, x in task.example_inputs(batch).items()}


def _trace(network: _Network, example: Inputs, metadata: Mapping[str, str]) -> bytes:
    with use_backend("reference"), _quiet_exporter():
        program = torch.onnx.export(
            network.eval(),
            (list(example.values()),),
            input_names=list(example),
            output_names=["logits"],
            dynamic_shapes=([{0: "batch"} for _ in example],),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(metadata)
    return program.model_proto.SerializeToString()


def _check(content: bytes, tasks: Mapping[str, Task], runs: Sequence[Run]) -> float:
    """At other batch sizes than the traced one, and against the models as they were trained, so that folding batch
    norm is checked too."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    network, worst = _Network(tasks, [run.build_model() for run in runs]), 0.0
    for size in CHECKED_BATCHES:
        inputs = _example(tasks, size)
        with use_backend("reference"):
            expected = network(list(inputs.values())).numpy()
        (found,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        error = float(np.abs(found - expected).max())
        if not error <= TOLERANCE * max(1.0, np.abs(expected).max()):
            raise InputError(
                f"{runs[0].folder}: onnxruntime's logits differ from PyTorch's by {error:.3g}; nothing was written"
            )
        worst = max(worst, error)
    return worst


def _notes(tasks: Mapping[str, Task], example: Inputs, predictor: Path | None) -> str:
    rows, classes = [], next(iter(tasks.values())).classes
    for name, tensor in example.items():
        shape = ", ".join(["batch", *map(str, tensor.shape[1:])])
        rows.append(f"| input `{name}` | {str(tensor.dtype).removeprefix('torch.')} | [{shape}] |")
    lines = ["# Running this model\n"]
    if predictor:
        lines.append(
            f"In Python, `from {predictor.stem} import Predictor` does all that follows for raw arrays, with only "
            "NumPy and onnxruntime. It reads no video.\n"
        )
    lines += [
        "| Tensor | Type | Shape |\n| --- | --- | --- |",
        *rows,
        f"| output `logits` | float32 | [batch, {len(classes)}] |\n",
        "Softmax turns the logits into probabilities. The classes, in order:\n",
        f"    {json.dumps(classes, ensure_ascii=False)}\n",
    ]
    if timeline := next(iter(tasks.values())).timeline:
        lines.append(
            f"This model classifies windows of {timeline.window} frames or samples, one every {timeline.stride}. "
            "At the ends of a recording, repeat its first or last frame. Each window is prepared as a clip. "
            "The classes are states: idle time, and the start, the middle and the end of each action. "
            "The predictor's `Decoder` turns their probabilities into segments, with the settings under "
            "`predictor` in the model's metadata.\n"
        )
    for suffix, task in tasks.items():
        lines += [f"## Preprocessing{f' for the inputs that end in `{suffix}`' * bool(suffix)}\n"]
        lines += [task.preprocessing().strip() + "\n"]
    return "\n".join(lines).encode(errors="backslashreplace").decode()


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter warns about its own internals. What matters is checked afterwards."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)
