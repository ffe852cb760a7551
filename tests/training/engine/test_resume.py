"""However a run stops, resuming it gives the weights of an unbroken run."""

import errno
import json
import multiprocessing
import os
import random
import shutil
import signal
import time

import numpy as np
import pytest
import torch

from fastfusion import files
from fastfusion.errors import InputError
from fastfusion.training.engine.loop import Loop
from fastfusion.training.engine.signals import Interrupted
from tests.tiny_runs import before_step, interrupt, same_weights, skeleton_files, train

EVERYTHING = (
    "weight_average=0.9",
    "validation=0.3",
    "balanced_sampling=true",
    "label_smoothing=0.1",
    "input.noise=0.01",
)
SETTINGS = {
    "sgd": (),
    "adamw with everything": ("optimizer.name=adamw", "optimizer.lr=0.01", "optimizer.clip_norm=1", *EVERYTHING),
    "float16": ("precision=float16", "model.mag=false", "epochs=2"),
}


def losses(run):
    return [row["loss"] for row in json.loads((run / "metrics.json").read_text())["history"]]


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_signals_save_first_and_resuming_is_exact(settings, clips, tmp_path, monkeypatch):
    settings, handler = (*settings, "min_steps_per_epoch=3"), signal.getsignal(signal.SIGINT)
    train(tmp_path / "unbroken", clips, *settings)
    for step, number in ((0, signal.SIGINT), (2, signal.SIGTERM), (4, signal.SIGINT)):
        interrupt(monkeypatch, tmp_path / "broken", clips, step, *settings, number=number)
    train(tmp_path / "broken", clips, *settings, resume=True)
    assert same_weights(tmp_path / "broken", tmp_path / "unbroken")
    assert losses(tmp_path / "broken") == losses(tmp_path / "unbroken")
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_signal_after_the_last_step_is_still_obeyed(clips, tmp_path, monkeypatch):
    monkeypatch.setattr(Loop, "_validate", lambda self: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted, match="saved step 3"):
        train(tmp_path, clips, "epochs=1")


def test_another_seed_gives_other_weights(clips, tmp_path):
    for seed in "01":
        train(tmp_path / seed, clips, f"seed={seed}")
    assert not same_weights(tmp_path / "0", tmp_path / "1")


def test_twenty_kills_at_random_moments(clips, tmp_path):
    """Saving after every step puts many kills inside a save. The rest hit the start, a step or the evaluation."""
    settings = (*EVERYTHING, "checkpoint_seconds=0", "min_steps_per_epoch=3")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["fastfusion.training.experiments.series", "fastfusion.tasks.skeleton", "torch._dynamo"]
    )

    def start(out):
        process = context.Process(target=train, args=(out, clips, *settings), kwargs={"resume": True})
        process.start()
        while not out.exists() and process.is_alive():
            time.sleep(0.001)
        return process

    def finish(process):
        process.join()
        assert process.exitcode == 0

    process, began = start(tmp_path / "unbroken"), time.perf_counter()
    finish(process)
    duration, moments, kills = time.perf_counter() - began, random.Random(0), 0
    for attempt in range(100):
        out = tmp_path / str(attempt)
        process = start(out)
        process.join(moments.uniform(0, duration))
        process.kill()
        process.join()
        kills += process.exitcode == -signal.SIGKILL
        finish(start(out))
        assert same_weights(out, tmp_path / "unbroken")
        assert not list(out.glob("*.partial"))
        if kills == 20:
            break
    assert kills == 20


def test_a_full_disk_keeps_the_last_checkpoint(clips, tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    train(tmp_path / "unbroken", clips)
    out = tmp_path / "run"
    interrupt(monkeypatch, out, clips, 1)
    saved = (out / "checkpoint.safetensors").read_bytes()
    with monkeypatch.context() as patch:
        before_step(patch, 2, lambda learner: patch.setattr(files.os, "fsync", no_space))
        with pytest.raises(InputError, match=r"checkpoint\.safetensors: cannot be written \(No space left"):
            train(out, clips, resume=True)
    assert (out / "checkpoint.safetensors").read_bytes() == saved
    assert not list(out.glob("*.partial"))
    train(out, clips, resume=True)
    assert same_weights(out, tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("ruin", "message"),
    [
        (lambda learner: learner.model.classifier.bias.data.fill_(np.nan), "the loss became nan at step 3"),
        (
            lambda learner: learner.model.classifier.bias.register_hook(lambda g: g * np.inf),
            "weights stopped being finite",
        ),
    ],
    ids=["loss", "gradient"],
)
def test_divergence_keeps_the_last_good_checkpoint(ruin, message, clips, tmp_path, monkeypatch):
    interrupt(monkeypatch, tmp_path, clips, 1)
    saved = (tmp_path / "checkpoint.safetensors").read_bytes()
    before_step(monkeypatch, 2, ruin)
    with pytest.raises(InputError, match=f"{message}.*last good checkpoint"):
        train(tmp_path, clips, "checkpoint_seconds=0", resume=True)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == saved
    assert not (tmp_path / "model.safetensors").exists()


def test_resuming_refuses_other_settings_or_data_but_lets_the_data_move(clips, tmp_path, monkeypatch):
    out, moved = tmp_path / "run", shutil.copytree(clips, tmp_path / "moved")
    interrupt(monkeypatch, out, clips, 0)
    with pytest.raises(InputError, match=r"started with optimizer\.lr = 0\.1, not 0\.2"):
        train(out, clips, "optimizer.lr=0.2", resume=True)
    interrupt(monkeypatch, out, moved, 1)
    file = skeleton_files(moved)[0]
    np.save(file, np.load(file)[::-1])
    with pytest.raises(InputError, match="changed since"):
        train(out, moved, resume=True)


def test_a_damaged_checkpoint_is_named(clips, tmp_path, monkeypatch):
    interrupt(monkeypatch, tmp_path, clips, 0)
    os.truncate(tmp_path / "checkpoint.safetensors", 20_000)
    with pytest.raises(InputError, match=r"checkpoint\.safetensors: damaged"):
        train(tmp_path, clips, resume=True)


def test_a_checkpoint_with_a_flipped_bit_or_an_edited_recipe_is_refused(clips, tmp_path, monkeypatch):
    interrupt(monkeypatch, tmp_path, clips, 0)
    recipe, checkpoint = tmp_path / "recipe.toml", tmp_path / "checkpoint.safetensors"
    recipe.write_text(recipe.read_text().replace('stream = "joint"', 'stream = "bone"'))
    with pytest.raises(InputError, match=r'trained with input\.stream = "joint", not "bone"'):
        train(tmp_path, clips, "input.stream=bone", resume=True)
    saved = checkpoint.read_bytes()
    checkpoint.write_bytes(saved[:-1] + bytes([saved[-1] ^ 1]))
    with pytest.raises(InputError, match=r"checkpoint\.safetensors: .*checksum of its weights"):
        train(tmp_path, clips, "input.stream=bone", resume=True)


def test_a_run_resumed_on_another_machine_keeps_its_precision(clips, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False})
    train(tmp_path / "unbroken", clips, "precision=auto")
    interrupt(monkeypatch, tmp_path / "moved", clips, 1, "precision=auto")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert train(tmp_path / "moved", clips, "precision=auto", resume=True)["train"]["hardware"] == "CPU in float32"
    assert same_weights(tmp_path / "moved", tmp_path / "unbroken")
