"""Time and memory of `evaluate`, `predict` and the report on a CPU, at UTD-MHAD's size and at ten times that."""

import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from fastfusion import data, files, report, training
from fastfusion.bench.harness.results import OURS, Row
from fastfusion.inference.classifier import Classifier
from fastfusion.runs.folder import METRICS

SUBJECTS, TRIALS = 9, (12, 120)  # of 8 classes: 864 and 8,640 clips
SHORT_RUN = ("epochs=1", "report=false", "test=false", "device=cpu")


def _evaluate(folder: Path, clips: Path) -> Callable[[], object]:
    return lambda: training.evaluate(folder, clips, device="cpu").scores()


def _predict(folder: Path, clips: Path) -> Callable[[], object]:
    return lambda: training.Predictor(folder, device="cpu").predict_many(sorted(clips.glob("*/*.npy")))


def _report(folder: Path, clips: Path) -> Callable[[], object]:
    evaluation = training.evaluate(folder, clips, device="cpu")
    classifier = Classifier.of_run(training.Run.open(folder), torch.device("cpu"), torch.float32)
    results = files.read_json(folder / METRICS) | {"test": evaluation.scores()}
    return lambda: report.write_report(folder, classifier, evaluation, results)


JOBS = {"evaluate": _evaluate, "predict": _predict, "report": _report}


def _time(job: str, folder: Path, clips: Path) -> tuple[float, float]:
    """In a fresh process with an empty cache: seconds on one core, and the process's peak memory in MiB."""
    torch.set_num_threads(1)
    os.environ["FASTFUSION_CACHE"] = str(clips.with_name(f"cache-{job}"))
    work, started = JOBS[job](folder, clips), time.process_time()
    work()
    return time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure() -> Iterator[Row]:
    # A spawned process would report its parent's peak memory as its own.
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as scratch, fresh:
        folder = Path(scratch) / "run"
        recipe = training.load_recipe("maformer-utd-tiny", [*SHORT_RUN, "data.synthetic=true"])
        training.train(recipe, None, folder, quiet=True)
        for trials in TRIALS:
            clips = data.write_synthetic(Path(scratch) / str(trials), SUBJECTS, trials, seed=1)
            (clips / "manifest.csv").unlink()  # without a split, every clip is scored
            for job in JOBS:
                seconds, memory = fresh.submit(_time, job, folder, clips).result()
                yield Row("scaling", f"{job}, {8 * SUBJECTS * trials:,} clips", OURS, seconds, "s", memory)
