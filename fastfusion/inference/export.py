"""Writes a run as ONNX, after checking it against PyTorch."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fastfusion import files
from fastfusion.backend import use_backend
from fastfusion.errors import InputError
from fastfusion.runs.folder import Run
from fastfusion.tasks.base import Inputs, Task

# Of the largest logit, or of 1 if all are smaller.
TOLERANCE = 1e-3
TRACED_BATCH = 2
CHECKED_BATCHES = (1, 3)


class _Exported(nn.Module):
    def __init__(self, task: Task, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.task, self.model, self.names = task, model, names

    def forward(self, tensors: list[Tensor]) -> Tensor:
        return self.task.logits(self.model, dict(zip(self.names, tensors, strict=True)))


def export_onnx(run: str | Path, out: str | Path) -> float:
    """Writes `out`, with a free batch size, and the deployer's notes `out`.md. Returns onnxruntime's largest error in a
    logit, at other batch sizes than the traced one. Nothing is written if that is too large."""
    out = Path(out).expanduser()
    if missing := [package for package in ("onnx", "onnxscript", "onnxruntime") if find_spec(package) is None]:
        raise InputError(f"export needs {', '.join(missing)}: install fastfusion with its 'export' extra")
    if out.suffix.lower() != ".onnx":
        raise InputError(f"{out}: the name must end in .onnx")
    opened = Run.open(run)
    task = opened.task
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        example = task.example_inputs(TRACED_BATCH)
        notes = _notes(task, example)
        content = _trace(task, task.for_inference(opened.build_model()), example, notes)
        error = _check(content, opened)
    with files.writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(out, content)
    files.write_atomically(notes_path(out), notes)
    return error


def notes_path(model_path: Path) -> Path:
    return model_path.with_name(model_path.name + ".md")


def _trace(task: Task, model: nn.Module, example: Inputs, notes: str) -> bytes:
    with use_backend("reference"), _quiet_exporter():
        program = torch.onnx.export(
            _Exported(task, model, list(example)).eval(),
            (list(example.values()),),
            input_names=list(example),
            output_names=["logits"],
            dynamic_shapes=([{0: "batch"} for _ in example],),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(classes=json.dumps(task.classes), preprocessing=notes)
    return program.model_proto.SerializeToString()


def _check(content: bytes, run: Run) -> float:
    """Against the model as it was trained, so that folding batch norm is checked too."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    model, worst = run.build_model(), 0.0
    for size in CHECKED_BATCHES:
        inputs = run.task.example_inputs(size)
        with use_backend("reference"):
            expected = run.task.logits(model, inputs).numpy()
        (found,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        error = float(np.abs(found - expected).max())
        if not error <= TOLERANCE * max(1.0, np.abs(expected).max()):
            raise InputError(
                f"{run.folder}: onnxruntime's logits differ from PyTorch's by {error:.3g}; nothing was written"
            )
        worst = max(worst, error)
    return worst


def _notes(task: Task, example: Inputs) -> str:
    rows = []
    for name, tensor in example.items():
        shape = ", ".join(["batch", *map(str, tensor.shape[1:])])
        rows.append(f"| input `{name}` | {str(tensor.dtype).removeprefix('torch.')} | [{shape}] |")
    return "\n".join(
        [
            "# Running this model\n",
            "| Tensor | Type | Shape |\n| --- | --- | --- |",
            *rows,
            f"| output `logits` | float32 | [batch, {len(task.classes)}] |\n",
            "Softmax turns the logits into probabilities. The classes, in order:\n",
            f"    {json.dumps(task.classes, ensure_ascii=False)}\n",
            "## Preprocessing\n",
            task.preprocessing().strip() + "\n",
        ]
    )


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
