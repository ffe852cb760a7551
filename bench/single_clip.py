"""MAFormer's inference on one clip. Every contender has batch norm folded, runs in bfloat16 and replays a graph."""

import copy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from bench.epoch_rate import random_dataset
from bench.problem import TOLERANCE, compiled, relative_error
from bench.results import OURS, Row
from bench.timing import capture, device_times, wall_times
from fastfusion import use_backend
from fastfusion.reference.csa import csa as literal_csa
from fastfusion.reference.csa_collapsed import collapsed_csa
from fastfusion.training import Predictor, files, load_recipe, run, settings
from fastfusion.training.hardware import arithmetic
from fastfusion.training.tasks.maformer import MAFormerTask

PROBLEMS = {
    "1×3×120×25×2": ("maformer-ntu60-xsub", "ntu25", 2),
    "1×3×48×20×1": ("maformer-utd", "kinect20", 1),
}


def measure(match: str = "", peers: bool = True, timed: bool = True) -> Iterator[Row]:
    if not torch.cuda.is_available():
        yield Row("single_clip", "", "", None, note="needs a GPU")
        return
    for label, problem in PROBLEMS.items():
        if match in label:
            with TemporaryDirectory() as folder, torch.no_grad():
                clip = _save_untrained_run(Path(folder), *problem)
                yield from _measure(label, Predictor(folder, precision="bfloat16"), clip, peers, timed)


def _save_untrained_run(folder: Path, name: str, layout: str, persons: int) -> np.ndarray:
    """Returns a clip that fits it."""
    recipe, dataset = load_recipe(name), random_dataset(layout, persons, 1)
    task = MAFormerTask.for_dataset(recipe, dataset, dataset.splits["train"])
    files.write_atomically(folder / run.RECIPE, settings.to_toml(recipe))
    run.save_model(folder, task, task.build_model(pretrained=False))
    assert dataset.skeleton is not None
    return dataset.skeleton[0]


def _plain(model: Callable[..., Any], x: Tensor, csa: Callable[..., Tensor]) -> Tensor:
    formulation = mock.patch.object(sys.modules["fastfusion.ops.csa"], "literal_csa", csa)
    with use_backend("reference"), formulation, arithmetic(x.device, torch.bfloat16):
        return model(x)


def _measure(label: str, predictor: Predictor, clip: np.ndarray, peers: bool, timed: bool) -> Iterator[Row]:
    (classifier,) = predictor.ensemble.members
    x = classifier.task.example_inputs(1)["skeleton"].cuda()
    exact = classifier.task.for_inference(classifier.task.build_model(pretrained=False)).cuda()
    exact.load_state_dict(classifier.model.state_dict())
    with use_backend("reference"):
        truth = exact(x)

    works: dict[str, Callable[[], Tensor]] = {OURS: partial(classifier.graphed.function, {"skeleton": x})}
    if peers:
        torch.compiler.reset()
        plain = copy.deepcopy(exact).bfloat16()  # so that no weight is cast at each call
        works["eager + graph"] = partial(_plain, plain, x, literal_csa)
        for name, csa in {"compiled + graph": literal_csa, "compiled, collapsed CSA + graph": collapsed_csa}.items():
            works[name] = partial(_plain, compiled(plain), x, csa)
    for name, work in works.items():
        if (error := relative_error([work()], [truth])) > TOLERANCE:
            raise ValueError(f"{name} gives a wrong result: relative error {error:.2g}")
    if timed:
        for name, value in device_times({name: capture(work) for name, work in works.items()}).items():
            yield Row("single_clip", label, name, value)
        whole = wall_times({"predict": partial(predictor.predict, clip)})["predict"]
        yield Row("single_clip", f"{label}, raw array to label", OURS, whole, note="wall time of Predictor.predict")
