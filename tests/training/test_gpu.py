"""The parts of training that only a GPU has: CUDA graphs, fused kernels, loss scaling and NCCL."""

import numpy as np
import pytest
import torch

from fastfusion import data, training
from fastfusion.kernels.runtime.launch import launches
from fastfusion.tasks import skeleton
from tests.tiny_runs import interrupt, skeleton_files, train, weights

pytestmark = pytest.mark.gpu

# The rate changes at every step of the warm-up, and drops tenfold after the graph has been captured.
ON_GPU = ("device=cuda", "min_steps_per_epoch=5", "optimizer.schedule=step", "optimizer.milestones=[2]")


@pytest.fixture(autouse=True)
def repeatable_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def test_graphs_follow_their_inputs_and_keep_earlier_outputs():
    total = torch.zeros((), device="cuda")
    graphed = training.Graphed(lambda inputs: total.add_(inputs["x"].sum()) * 1, "cuda")
    values = [torch.full((1 + step % 2,), float(step)) for step in range(12)]
    outputs = [graphed({"x": value}) for value in values]
    assert torch.stack(outputs).tolist() == np.cumsum([value.sum() for value in values]).tolist()
    assert graphed.replays == 8


@pytest.mark.parametrize(
    "settings",
    [
        (),
        ("optimizer.name=adamw", "optimizer.lr=0.01", "optimizer.clip_norm=1", "weight_average=0.9"),
        ("precision=float16",),
    ],
    ids=["sgd", "adamw", "float16"],
)
def test_graphed_eager_and_resumed_runs_agree(settings, clips, tmp_path, monkeypatch):
    settings = (*ON_GPU, *settings)
    train(tmp_path / "eager", clips, *settings, "cuda_graph=false")
    before = launches.total()
    results = train(tmp_path / "graphed", clips, *settings)
    assert launches.total() > before
    assert results["history"][-1]["loss"] < results["history"][0]["loss"]
    interrupt(monkeypatch, tmp_path / "resumed", clips, 6, *settings)
    train(tmp_path / "resumed", clips, *settings, resume=True)
    for other in ("graphed", "resumed"):
        torch.testing.assert_close(weights(tmp_path / other), weights(tmp_path / "eager"))


def test_clips_in_host_memory_train_alike(clips, tmp_path, monkeypatch):
    settings = (*ON_GPU, "precision=float32", "optimizer.lr=0.01")
    resident = train(tmp_path / "resident", clips, *settings)
    monkeypatch.setattr(
        skeleton,
        "SkeletonSampler",
        lambda *a, device, resident: data.SkeletonSampler(*a, device=device, resident=False),
    )
    host = train(tmp_path / "host", clips, *settings)
    assert [row["loss"] for row in host["history"]] == pytest.approx(
        [row["loss"] for row in resident["history"]], rel=1e-3
    )


def test_a_late_shape_does_not_double_the_memory():
    graphed = training.Graphed(lambda inputs: torch.ones(2**28, device="cuda").sum() + inputs["x"].sum(), "cuda")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    for length in (1, 1, 1, 2, 2, 1, 2, 1):
        assert graphed({"x": torch.zeros(length)}) == 2**28
    assert torch.cuda.max_memory_reserved() - before < 1.5 * 2**30


def test_absent_bodies_are_skipped_inside_graphs(clips, tmp_path):
    for name in ("true", "false"):
        train(tmp_path / name, clips, *ON_GPU, "data.persons=2", f"cuda_graph={name}")
    torch.testing.assert_close(weights(tmp_path / "true"), weights(tmp_path / "false"))


@pytest.mark.parametrize("matmul", ["ieee", "tf32"])
def test_single_clips_replay_a_graph_and_match_batches_and_the_cpu(matmul, trained, clips, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", matmul)
    files, predictor = skeleton_files(clips), training.Predictor(trained, device="cuda")
    alone = np.concatenate([predictor.probabilities([file]) for file in files])
    assert predictor.ensemble.members[0].graphed.replays == len(files) - 2
    np.testing.assert_allclose(alone, predictor.probabilities(files), atol=1e-4)
    np.testing.assert_allclose(alone, training.Predictor(trained, device="cpu").probabilities(files), atol=1e-4)


def test_distributed_training_over_nccl_keeps_the_fused_path(clips, tmp_path, monkeypatch):
    def launched_by_training(out):
        before = launches.copy()
        train(out, clips, *ON_GPU, "validation=0.3", "cuda_graph=false")
        return launches - before

    launched_by_training(tmp_path / "first")  # only this one checks the kernels
    plain = launched_by_training(tmp_path / "plain")
    launch = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (launch | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    assert launched_by_training(tmp_path / "distributed") == plain
    assert plain.total() > 0
    torch.testing.assert_close(weights(tmp_path / "distributed"), weights(tmp_path / "plain"))
