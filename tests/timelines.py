"""Whole recordings of made-up movements, with idle time between them, and runs that learn them in seconds."""

import csv
from pathlib import Path

import numpy as np

from fastfusion import training
from tests.data import bodies
from tests.tiny_runs import TINY_UCFFORMER

RATE = 20
# Each recording's actions, as (label, seconds, idle seconds before it). Two taps follow each other without a pause.
SCRIPT = [("tap", 0.5, 2), ("shake", 8, 1.5), ("lift", 1.5, 0), ("tap", 0.5, 2), ("tap", 0.5, 0), ("lift", 1.5, 1)]
QUICK = (
    *("timeline.enabled=true", f"data.inertial_rate={RATE}", "epochs=4", "min_steps_per_epoch=30", "batch_size=32"),
    *("optimizer.lr=0.01", "optimizer.warmup_epochs=0.5", "input.trim=0", "input.steps=4", "model.inertial.filters=8"),
)


def performance(seed, script=SCRIPT):
    """Sensor samples [T,3], and the spans in them as (label, first frame, end)."""
    random, pieces, spans, frames = np.random.default_rng(seed), [], [], 0
    for label, seconds, pause in script:
        idle, length = (round(RATE * own * random.uniform(0.85, 1.15)) for own in (pause, seconds))
        phase = (np.arange(length) + 0.5) / length
        motion = {
            "tap": [1 + phase, 0 * phase, 2 - 4 * phase],
            "lift": [0 * phase, 1 + phase, 0 * phase],
            "shake": [2 * np.sin(1.5 * np.arange(length)), -1 + 0 * phase, 0 * phase],
        }[label]
        pieces += [np.zeros((idle, 3)), np.stack(motion, 1)]
        spans.append((label, frames + idle, frames + idle + length))
        frames += idle + length
    samples = np.concatenate([*pieces, np.zeros((2 * RATE, 3))]) + np.array([0, 0, 1])
    return np.float32(samples + 0.05 * random.standard_normal(samples.shape)), spans


def as_poses(samples):
    """A body of 20 joints whose right arm follows the samples."""
    poses = np.tile(bodies.performance()[0], (len(samples), 1, 1))
    poses[:, 9:12] += 0.1 * samples[:, None]
    return np.float32(poses)


def write_manifest(folder, subjects=5, modalities=("inertial",)):
    """The last subject is for testing."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    rows = [["label", *modalities, "subject", "split", "start_frame", "end_frame"]]
    for subject in range(subjects):
        samples, spans = performance(subject)
        for modality in modalities:
            np.save(folder / f"{subject}_{modality}.npy", samples if modality == "inertial" else as_poses(samples))
        side, files = "test" if subject == subjects - 1 else "train", [f"{subject}_{m}.npy" for m in modalities]
        rows += [[label, *files, subject, side, start, end] for label, start, end in spans]
    with (folder / "manifest.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder


def train_timeline(out, data, *overrides, **options):
    recipe = training.load_recipe("ucfformer", [*TINY_UCFFORMER, *QUICK, *overrides])
    return training.train(recipe, data, out, quiet=True, **options)
