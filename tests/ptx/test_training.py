"""Whole models train on UTD-MHAD's clips through the kernels compiled for an H100, in bfloat16."""

import re
import zipfile

import pytest
import torch

from fastfusion import training, use_backend
from tests.ptx.emulator.driver import emulating
from tests.tiny_runs import weights

# Eight clips to train on are one batch, so each epoch's loss is one step's. SGD, unlike Adam, feels a gradient's size.
STEPS = 6
COMMON = (f"epochs={STEPS}", "batch_size=8", "device=cpu", "test=false", "report=false", "label_smoothing=0")
SGD = ("optimizer.name=sgd", "optimizer.warmup_epochs=0")
MAFORMER = ("model.widths=[32]", "model.mag=true", "model.groups=8", "input.frames=12", "optimizer.lr=0.003")
UCFFORMER = (
    *("model.dim=32", "model.heads=2", "model.skeleton.widths=[16]", "model.inertial.filters=8", "optimizer.lr=0.02"),
    *("model.inertial.hidden=16", "input.steps=4", "input.dropout=0.3"),
)


@pytest.fixture(scope="module")
def utd(real_data, tmp_path_factory):
    """Four actions by three subjects, of whom two train. One training clip lacks its inertial data."""
    folder = tmp_path_factory.mktemp("utd")
    for name in ("Skeleton.zip", "Inertial.zip"):
        with zipfile.ZipFile(real_data / "utd-mhad" / name) as archive:
            archive.extractall(folder, filter(re.compile(r".*/a(1|4|12|24)_s[123]_t1_").match, archive.namelist()))
    (folder / "Inertial" / "a4_s3_t1_inertial.mat").unlink()
    return folder


def train(out, data, recipe, settings, precision):
    """Each step's loss, and the final weights and statistics as one vector."""
    results = training.train(training.load_recipe(recipe, [*settings, f"precision={precision}"]), data, out, quiet=True)
    saved = torch.cat([x.flatten() for x in weights(out).values() if x.is_floating_point()])
    return torch.tensor([epoch["loss"] for epoch in results["history"]]), saved


@pytest.mark.parametrize(
    ("recipe", "settings", "kernels"),
    [
        ("maformer-utd-tiny", MAFORMER, {"score_gradients", "csa_input_gradient", "batch_norm_input_gradient"}),
        ("ucfformer-utd-tiny", UCFFORMER, {"single_tile_backward", "linear_act_backward", "align_backward"}),
    ],
    ids=["MAFormer", "UCFFormer with absent modalities"],
)
def test_the_losses_follow_the_float32_reference(recipe, settings, kernels, utd, tmp_path):
    run = (utd, recipe, (*COMMON, *SGD, *settings))
    with use_backend("reference"):
        exact_losses, exact_weights = train(tmp_path / "exact", *run, "float32")
        _, plain_weights = train(tmp_path / "plain", *run, "bfloat16")
    with emulating(90) as emulation:  # a failure of the check before the first step would raise here
        losses, final_weights = train(tmp_path / "emulated", *run, "bfloat16")

    assert all(emulation.launched[kernel] >= STEPS for kernel in kernels), emulation
    assert emulation.replayed.total() > emulation.launched.total() / 2
    assert len(losses) == STEPS
    assert losses[-1] < 0.9 * losses[0], losses
    torch.testing.assert_close(losses, exact_losses, rtol=2**-7, atol=0)  # one rounding step of bfloat16
    drift, plain_drift = ((x - exact_weights).norm() for x in (final_weights, plain_weights))
    assert drift <= 2 * plain_drift, (drift, plain_drift)
