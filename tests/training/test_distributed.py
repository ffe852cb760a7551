"""Two processes on loopback, started by torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fastfusion import backend, data, training
from fastfusion.errors import InputError
from fastfusion.training.engine.learner import Learner
from fastfusion.training.engine.signals import Interrupted
from fastfusion.verify import self_check
from tests.tiny_runs import same_weights, train, train_ucfformer

SETTINGS = ("validation=0.3", "weight_average=0.5", "min_steps_per_epoch=3")
FUSION = ("epochs=3", "input.dropout=0.5")


def worker(clips, out):
    """Everything happens in one launch, since starting PyTorch twice is most of the cost."""
    torch.distributed.init_process_group("gloo")
    rank, original, record = torch.distributed.get_rank(), Learner.step, {"labels": []}

    def recording(self, fetched, labels, number, rate):
        figures = original(self, fetched, labels, number, rate)
        record["labels"].append(labels.tolist())
        record["weights"] = self.model.classifier.weight.tolist()
        return figures

    def signalled(self, fetched, labels, number, rate):
        if (rank, number) == (1, 3):
            os.kill(os.getpid(), 15)
        return original(self, fetched, labels, number, rate)

    Learner.step = recording
    train(out / "unbroken", clips, *SETTINGS)
    Learner.step = signalled
    with pytest.raises(Interrupted, match="saved step 4"):
        train(out / "resumed", clips, *SETTINGS)
    train(out / "resumed", clips, *SETTINGS, resume=True)
    with pytest.raises(Interrupted, match="saved step 4"):
        train_ucfformer(out / "fusion resumed", clips, *SETTINGS, *FUSION)
    train_ucfformer(out / "fusion resumed", clips, *SETTINGS, *FUSION, resume=True)
    Learner.step = original
    train_ucfformer(out / "fusion unbroken", clips, *SETTINGS, *FUSION)
    with pytest.raises(InputError, match="already holds a run"):
        train(out / "resumed", clips, *SETTINGS)
    with pytest.raises(InputError, match="cannot be shared equally"):
        train(out / "odd", clips, "batch_size=7")
    for count in (1, 7):
        record[f"logits of {count}"] = training.evaluate(
            out / "unbroken", out / f"{count} clips", device="cpu"
        ).logits.tolist()
    # Only the second process rehearses, so it would hang if that needed the first.
    backend.takes_kernels = lambda x: rank == 1 and x.numel() == 0
    self_check.first_fault = lambda step, passes: step() or "csa is wrong"
    record["notes"] = train(out / "wrong kernel", clips, "epochs=1")["notes"]
    record["fault"] = backend.kernel_fault
    (out / f"{rank}.json").write_text(json.dumps(record))
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def launched(clips, tmp_path_factory):
    out = tmp_path_factory.mktemp("distributed")
    unseen = data.write_synthetic(out / "unseen", subjects=2, trials=1, seed=1)
    for count in (1, 7):
        for file in sorted(unseen.glob("*/*.npy"))[:count]:
            (folder := out / f"{count} clips" / file.parent.name).mkdir(parents=True, exist_ok=True)
            np.save(folder / file.name, np.load(file))
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    command = [sys.executable, *launcher, "--local-addr=127.0.0.1", "-m", "tests.training.test_distributed", clips, out]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, check=True, timeout=300, cwd=Path(__file__).parents[2], env=environment)
    return out, [json.loads((out / f"{rank}.json").read_text()) for rank in range(2)]


def test_processes_split_each_batch_and_keep_the_same_weights(launched, clips, tmp_path, monkeypatch):
    _, (first, second) = launched
    batches, original = [], Learner.step
    monkeypatch.setattr(
        Learner,
        "step",
        lambda self, f, labels, *rest: batches.append(labels.tolist()) or original(self, f, labels, *rest),
    )
    train(tmp_path, clips, *SETTINGS)
    assert [a + b for a, b in zip(first["labels"], second["labels"], strict=True)] == batches
    assert first["weights"] == second["weights"]


def test_a_signal_to_one_process_stops_both_and_resuming_is_exact(launched):
    out, _ = launched
    assert same_weights(out / "resumed", out / "unbroken")
    assert same_weights(out / "fusion resumed", out / "fusion unbroken")


@pytest.mark.parametrize("count", [1, 7])
def test_evaluation_counts_each_clip_once(launched, count):
    out, records = launched
    alone = training.evaluate(out / "unbroken", out / f"{count} clips", device="cpu").logits
    assert len(alone) == count
    for record in records:
        np.testing.assert_allclose(record[f"logits of {count}"], alone, atol=1e-5)


def test_a_wrong_kernel_in_one_process_takes_all_off_the_kernels(launched):
    for record in launched[1]:
        assert record["fault"] == "csa is wrong"
        assert "csa is wrong" in record["notes"][-1]


def test_the_metrics_are_those_of_the_saved_weights(launched):
    out, _ = launched
    saved = json.loads((out / "unbroken" / "metrics.json").read_text())
    assert saved["train"]["processes"] == 2
    assert saved["test"] == pytest.approx(training.evaluate(out / "unbroken", device="cpu").scores(), abs=1e-5)


if __name__ == "__main__":
    worker(*map(Path, sys.argv[1:]))
