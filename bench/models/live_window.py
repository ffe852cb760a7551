"""One window of live frames on a CPU in float32, against onnxruntime on our own export of the same run."""

from collections.abc import Callable, Container, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastfusion import data
from fastfusion.bench.harness.problem import require_close
from fastfusion.bench.harness.results import OURS, Row, not_run
from fastfusion.bench.harness.timing import cpu_times
from fastfusion.bench.models.single_clip import save_untrained_run
from fastfusion.inference.export import export_onnx
from fastfusion.inference.predictor import Predictor
from fastfusion.inference.streaming import SlidingWindow
from fastfusion.tasks.base import Inputs

BENCHMARK, RECIPE, PEER = "live_window", "maformer", "onnxruntime"
Network = Callable[[Inputs], Tensor]


def _in_onnxruntime(folder: Path) -> Network:
    import onnxruntime

    export_onnx(folder, folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_free_dimension_override_by_name("batch", 1)  # lets it fold the arithmetic on shapes
    runtime = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(runtime.run(None, {name: x.numpy() for name, x in inputs.items()})[0])


def _network_alone(folder: Path, network: Network | None = None) -> Callable[[], Tensor]:
    (classifier,) = Predictor(folder, device="cpu").ensemble.members
    torch.manual_seed(0)
    windows = cycle([classifier.task.example_inputs(1) for _ in range(2)])
    work = torch.no_grad()(lambda: (network or classifier.graphed)(next(windows)))
    for _ in range(6):  # both settle within a few calls
        work()
    return work


def _frames_to_label(folder: Path, network: Network | None = None) -> Callable[[], Tensor]:
    """Pushes frames until a window is complete. A peer's network gets the same cleaning and sampling as ours."""
    predictor = Predictor(folder, device="cpu")
    if network:
        classifier: Any = predictor.ensemble.members[0]
        classifier.graphed = network
    window, frames = SlidingWindow(predictor, threshold=0), cycle(np.load(folder / "clip.npy")[0])

    def confidence() -> Tensor:
        span = next(filter(None, map(window.push, frames)))
        if span.label is None:
            raise RuntimeError(f"the window got no label: {span.reason}")
        return torch.tensor(span.confidence)

    return confidence


PROBLEMS = {
    f"recipe {RECIPE}, the network alone": _network_alone,
    f"recipe {RECIPE}, frames to label": _frames_to_label,
}


def measure(match: str = "", peers: bool = True, done: Container[str] = ()) -> Iterator[Row]:
    if not (labels := [label for label in PROBLEMS if match in label and label not in done]):
        return
    with TemporaryDirectory() as scratch:
        folder, can_export = Path(scratch), all(map(find_spec, ("onnx", "onnxscript", "onnxruntime")))
        torch.manual_seed(0)
        np.save(folder / "clip.npy", save_untrained_run(folder, RECIPE, data.synthetic(2, 1)))
        peer = _in_onnxruntime(folder) if peers and can_export else None
        for label in labels:
            works = {OURS: (ours := partial(PROBLEMS[label], folder))()}
            if peer:
                works[PEER] = PROBLEMS[label](folder, peer)
                require_close([works[OURS]()], [works[PEER]()], tolerance=1e-3)
            yield from (Row(BENCHMARK, label, name, time / 1e3, "ms") for name, time in cpu_times(works, ours).items())
            if peers and not peer:
                yield not_run(BENCHMARK, label, PEER, "it needs the 'export' extra")
