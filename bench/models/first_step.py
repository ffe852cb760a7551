"""How long MAFormer's first training step takes in a new process, with the compilers' caches empty and then filled."""

import multiprocessing
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from tempfile import TemporaryDirectory

import torch

from fastfusion.bench.harness.machine import HALF
from fastfusion.bench.harness.results import OURS, Row
from fastfusion.bench.harness.training import Training
from fastfusion.bench.models.maformer import FULL
from fastfusion.runtime.hardware import tuned_convolutions


def _seconds(cache: str) -> float:
    """From building the model to the end of its first step, with the settings of `fastfusion train`."""
    os.environ.update(TRITON_CACHE_DIR=f"{cache}/triton", CUDA_CACHE_PATH=f"{cache}/cuda")
    started = time.perf_counter()
    model, x, labels = FULL.draw()
    with tuned_convolutions():
        Training(model, partial(model, x), labels, HALF).step()()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def measure() -> Iterator[Row]:
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with TemporaryDirectory() as cache, fresh:
        for state in ("cold", "warm"):
            yield Row("first_step", f"{FULL.label}, {state} cache", OURS, fresh.submit(_seconds, cache).result(), "s")
