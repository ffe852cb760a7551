"""MAFormer's inference on one clip. Every contender has batch norm folded, runs in bfloat16 and replays a graph."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from fastfusion import data, files, settings, use_backend
from fastfusion.bench.harness.compiling import obstacle
from fastfusion.bench.harness.problem import require_close
from fastfusion.bench.harness.results import OURS, Row, failed, not_run
from fastfusion.bench.harness.timing import Work, capture, device_times, wall_times
from fastfusion.bench.peers.maformer import FORMS
from fastfusion.bench.peers.rope import tuned_plain_attention
from fastfusion.bench.pipeline.epoch_rate import random_dataset
from fastfusion.runs.folder import RECIPE, save_model
from fastfusion.runtime.graphs import EAGER_CALLS
from fastfusion.runtime.hardware import arithmetic
from fastfusion.tasks.skeleton import SkeletonTask
from fastfusion.training import Predictor, load_recipe

PEERS = ("eager + graph", "compiled by block + graph")
PROBLEMS = {
    "1×3×120×25×2": ("maformer-ntu60-xsub", "ntu25", 2),
    "1×3×48×20×1": ("maformer-utd", "kinect20", 1),
}


def measure(match: str = "", peers: bool = True) -> Iterator[Row]:
    for label, (recipe, layout, persons) in PROBLEMS.items():
        if match in label:
            with TemporaryDirectory() as folder, torch.no_grad():
                clip = save_untrained_run(Path(folder), recipe, random_dataset(layout, persons, 1))
                yield from _measure(label, Predictor(folder, precision="bfloat16"), clip, peers)


def save_untrained_run(folder: Path, name: str, dataset: data.Dataset) -> np.ndarray:
    """Returns a clip that fits it."""
    recipe = load_recipe(name)
    task = SkeletonTask.for_dataset(recipe, dataset, dataset.splits["train"])
    files.write_atomically(folder / RECIPE, settings.to_toml(recipe))
    save_model(folder, task, task.build_model(pretrained=False))
    assert dataset.skeleton is not None
    return dataset.skeleton[0]


def _measure(label: str, predictor: Predictor, clip: np.ndarray, peers: bool) -> Iterator[Row]:
    (classifier,) = predictor.ensemble.members
    x = classifier.task.example_inputs(1)["skeleton"].cuda()
    plain = classifier.task.for_inference(classifier.task.build_model(pretrained=False)).cuda()
    plain.load_state_dict(classifier.model.state_dict())
    with use_backend("reference"):
        truth = plain(x)
    plain.bfloat16()  # so that no weight is cast at each call

    def checked_graph(work: Callable[[], Any]) -> Work:
        require_close([work()], [truth])
        return capture(work)

    ours = checked_graph(partial(classifier.graphed.function, {"skeleton": x}))
    yield Row("single_clip", label, OURS, device_times({OURS: ours})[OURS])
    for _ in range(EAGER_CALLS + 1):
        predictor.predict(clip)
    whole = wall_times({OURS: partial(predictor.predict, clip)})[OURS]
    yield Row("single_clip", f"{label}, raw array to label", OURS, whole, note="wall time of Predictor.predict")

    for name in PEERS if peers else ():
        if why := obstacle(name):
            yield not_run("single_clip", label, name, why)
            continue
        torch.compiler.reset()
        with ExitStack() as stack:
            stack.enter_context(use_backend("reference"))
            stack.enter_context(arithmetic(x.device, torch.bfloat16))
            stack.enter_context(tuned_plain_attention(6 * x.shape[3], [16, 32, 64]))
            FORMS[name].apply(plain)
            try:
                peer = checked_graph(partial(plain, x))
            except Exception as failure:
                yield failed("single_clip", label, name, failure)
                continue
            times = device_times({OURS: ours, name: peer})  # while the RoPE tables are alive
        yield Row("single_clip", label, name, times[name], note=f"ours took {times[OURS]:.0f} µs in turn with it")
