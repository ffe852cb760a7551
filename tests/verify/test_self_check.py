"""The check of the kernels before a run's first step."""

import re
import signal
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime.errors import OutOfResources

from fastfusion import backend, nn, ops, training, use_backend
from fastfusion.errors import InputError
from fastfusion.kernels.batch_norm.normalise_kernels import batch_norm_input_gradient, batch_norm_output
from fastfusion.kernels.runtime import tuned
from fastfusion.kernels.runtime.launch import launches
from fastfusion.kernels.temporal_shift import temporal_shift_copy
from fastfusion.ops._dispatch import OPERATORS
from fastfusion.runtime.distributed import World
from fastfusion.training import trainer
from fastfusion.training.engine.monitor import Monitor
from fastfusion.training.engine.rehearsal import check_kernels
from fastfusion.training.engine.signals import Interrupted
from fastfusion.training.trainer import build_learner, prepare
from fastfusion.verify import self_check
from tests.tiny_runs import before_step, same_weights, tiny, train, train_ucfformer

SMALL = ("batch_size=2", "epochs=1", "precision=float32", "model.widths=[8]", "model.heads=1", "model.groups=2")
SMALL += ("model.mag=false", "input.frames=2")
SMALL_UCFFORMER = ("batch_size=2", "precision=float32", "model.dim=8", "model.heads=1", "model.layers=1")
SMALL_UCFFORMER += ("input.dropout=0.3", "test=false", "model.skeleton.architecture=stgcn", "model.skeleton.widths=[4]")


@pytest.fixture(autouse=True)
def fresh_machine(tmp_path, monkeypatch):
    """Nothing is known about the kernels, and "auto" takes them, through the interpreter if there is no GPU."""
    monkeypatch.setenv("FASTFUSION_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(backend, "_on_gpu", lambda x: True)
    monkeypatch.setattr(backend, "kernel_fault", None)
    with backend.without("replay"):  # which would go around a spoiled kernel
        yield


def one_percent_off(run, *arguments, **settings):
    tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.is_floating_point()]
    before = [x.clone() for x in tensors]
    run(*arguments, **settings)
    for x, old in zip(tensors, before, strict=True):
        if not torch.allclose(x, old, 0, 0, equal_nan=True):
            x.data *= 1.01


def call(run, *arguments, **settings):
    run(*arguments, **settings)


def does_not_fit(*_, **__):
    raise OutOfResources(2, 1, "shared memory")


def in_turn(*hows, then):
    turns = iter(hows)
    return lambda *arguments, **settings: next(turns, then)(*arguments, **settings)


def spoil(monkeypatch, kernel, how):
    monkeypatch.setattr(kernel, "run", partial(how, kernel.run))


class Shift(torch.nn.Module):
    def forward(self, x):
        return ops.temporal_shift(x.unsqueeze(-1), divisor=2)


@pytest.fixture
def first_fault(device, tmp_path):
    module = torch.nn.Sequential(nn.BatchNormAct(4, negative_slope=0.1), Shift()).to(device)

    def check(dtype=torch.float32, passes=tmp_path / "passes", samples=2):
        x = torch.zeros(samples, 4, 2, 3, dtype=dtype, device=device, requires_grad=True)
        return self_check.first_fault(lambda: module(x).sum().backward(), passes)

    return check


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("kernel", "how", "fault"),
    [
        (batch_norm_output, one_percent_off, "batch_norm_act 2×4×2×3 in .*: out is off by"),
        (batch_norm_input_gradient, one_percent_off, "batch_norm_act 2×4×2×3 in .*: dx is off by"),
        (temporal_shift_copy, one_percent_off, "temporal_shift 2×4×2×3×1 in .*: out is off by"),
        (batch_norm_output, does_not_fit, "batch_norm_act .*shared memory"),
        (batch_norm_input_gradient, does_not_fit, "batch_norm_act .*shared memory"),
    ],
    ids=["wrong forward", "wrong backward", "wrong second operator", "no forward", "no backward"],
)
def test_a_faulty_kernel_is_named_every_time(kernel, how, fault, dtype, first_fault, monkeypatch):
    spoil(monkeypatch, kernel, how)
    for _ in range(2):
        assert re.match(fault, first_fault(dtype))


@pytest.mark.parametrize("operator", ["batch_norm_act", "axis_attention_packed"])
def test_absence_is_checked_though_the_first_batch_has_none(operator, device, tmp_path, monkeypatch):
    norm, x = nn.BatchNormAct(4).to(device), torch.randn(3, 2, 4, 3, 1, 4, device=device)
    present, right = x.new_ones(x.shape[:3], dtype=torch.bool), OPERATORS[operator].fused
    step, wrong = {
        "batch_norm_act": (
            lambda: norm(x.flatten(3).movedim(2, 1), sample_weight=x.new_ones(3)),
            lambda x, residual, norm: right(x, residual, norm._replace(sample_weight=norm.sample_weight + 1e-9)),
        ),
        "axis_attention_packed": (
            lambda: ops.axis_attention_packed(x, "time", mask=present),
            lambda *given, **options: right(*given, **options | {"mask": present}),
        ),
    }[operator]
    assert self_check.first_fault(step, tmp_path / "right") is None
    monkeypatch.setitem(vars(OPERATORS[operator]), "fused", wrong)
    assert re.match(f"{operator} .*out is off", self_check.first_fault(step, tmp_path / "wrong"))


def test_a_pass_is_remembered_until_something_changes(first_fault, monkeypatch):
    def repeats(**options):
        before = launches["batch_norm_input_gradient"]
        assert first_fault(**options) is None
        return launches["batch_norm_input_gradient"] - before - 1

    assert (repeats(), repeats(), repeats(dtype=torch.float16), repeats(samples=3)) == (1, 0, 1, 1)
    for owner, name, value in (
        (torch, "__version__", "3.0"),
        (self_check, "version", lambda package: "9.0"),
        (self_check, "platform", lambda gpu: "another GPU, Triton or source"),
        (tuned, "changes_in_use", lambda gpu: {"a site": {"num_warps": 2}}),
    ):
        monkeypatch.setattr(owner, name, value)
        assert (repeats(), repeats()) == (1, 0)


def test_a_call_that_is_cut_down_is_checked_twice_since_training_replays_it(first_fault, monkeypatch):
    monkeypatch.setattr(self_check, "ELEMENTS", 1)
    spoil(monkeypatch, batch_norm_output, in_turn(call, call, then=one_percent_off))  # the step, and the first check
    assert first_fault(samples=5).startswith("batch_norm_act 5×4×2×3")


def test_a_mismatch_counts_if_it_comes_back_on_other_values(first_fault, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        spoil(patch, batch_norm_output, in_turn(call, one_percent_off, then=call))
        assert first_fault(passes=tmp_path / "once") is None
    spoil(monkeypatch, batch_norm_output, in_turn(call, one_percent_off, call, one_percent_off, then=call))
    assert "out is off" in first_fault()


def test_a_kernel_that_fails_only_on_the_whole_batch_is_a_fault(first_fault, monkeypatch):
    spoil(monkeypatch, batch_norm_output, in_turn(does_not_fit, then=call))
    assert re.match("batch_norm_act .*shared memory", first_fault())


def test_a_kernel_that_stops_the_gpu_ends_the_run_with_advice(first_fault, monkeypatch):
    """Triton's launcher reports it as a plain RuntimeError."""
    error = RuntimeError("Triton Error [CUDA]: an illegal memory access\nCompile with more checks")
    monkeypatch.setattr(batch_norm_output, "run", Mock(side_effect=error))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", Mock(side_effect=torch.AcceleratorError("CUDA error")))
    with pytest.raises(InputError, match=r"batch_norm_act .*illegal memory access\); set FASTFUSION_BACKEND=reference"):
        first_fault()


def test_a_cache_that_cannot_be_written_hides_no_fault(first_fault, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert first_fault(passes=tmp_path / "file" / "passes") is None
    spoil(monkeypatch, batch_norm_input_gradient, one_percent_off)
    assert first_fault(passes=tmp_path / "file" / "passes")


def test_the_steps_own_error_is_not_blamed_on_the_kernels(device, tmp_path):
    norm = nn.BatchNormAct(4).to(device)
    with pytest.raises(IndexError):
        self_check.first_fault(lambda: norm(torch.randn(3, 4, device=device))[5], tmp_path)


def test_the_users_choice_of_tf32_raises_no_alarm_and_stays(first_fault, monkeypatch):
    """Once cuDNN's two precisions differ, torch refuses to read its older flag for both."""
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    assert first_fault() is None
    assert (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.rnn.fp32_precision) == ("tf32", "ieee")


def test_a_frozen_part_is_checked_forward_alone(device, tmp_path, monkeypatch):
    norm, x = nn.BatchNormAct(4).to(device), torch.randn(2, 4, device=device)
    spoil(monkeypatch, batch_norm_input_gradient, does_not_fit)
    before = launches["batch_norm_output"]
    assert self_check.first_fault(torch.no_grad()(lambda: norm(x)), tmp_path) is None
    assert launches["batch_norm_output"] == before + 2


def test_right_kernels_pass_and_the_weights_statistics_and_random_state_stay(clips, device):
    world, monitor = World(device), Monitor(quiet=True)
    task, dataset, lender = prepare(tiny(*SMALL, "test=false", f"data.path={clips}"), world)
    learner = build_learner(task, dataset, lender, world, monitor)
    learner.model.register_forward_hook(lambda _, inputs, logits: logits + torch.rand(()))
    state, random = {name: x.clone() for name, x in learner.state().items()}, torch.get_rng_state()
    launches.clear()
    assert check_kernels(learner, dataset, monitor) == []
    assert launches["csa_input_gradient"] == 2  # in the step, and alone
    torch.testing.assert_close(learner.state(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert all(parameter.grad is None for parameter in learner.model.parameters())


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_a_model_that_deepcopy_refuses_is_checked_too(clips, device, monkeypatch):
    monkeypatch.setattr(backend, "choose", lambda operator, *_: choose_only("csa", operator))
    world, monitor = World(device), Monitor(quiet=True)
    task, dataset, lender = prepare(tiny(*SMALL, "test=false", f"data.path={clips}"), world)
    learner = build_learner(task, dataset, lender, world, monitor)
    head = torch.nn.utils.weight_norm(learner.model.get_submodule(task.head))
    with backend.without("fusions"):
        assert check_kernels(learner, dataset, monitor) == []
    assert head.weight_v.grad is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs repeat bit for bit on a CPU")
def test_a_run_is_the_same_bit_for_bit_with_the_check_also_when_resumed(clips, tmp_path, monkeypatch):
    """Only the check takes the kernels, which keeps the runs short."""
    monkeypatch.setattr(backend, "_on_gpu", lambda x: False)
    settings = (*SMALL_UCFFORMER, "weight_average=0.9")
    train_ucfformer(tmp_path / "without", clips, *settings)
    monkeypatch.setattr(trainer, "check_kernels", use_backend("fused")(check_kernels))
    launches.clear()
    with monkeypatch.context() as patch:
        before_step(patch, 2, lambda learner: signal.raise_signal(signal.SIGINT))
        with pytest.raises(Interrupted):
            train_ucfformer(tmp_path / "with", clips, *settings)
    first = launches.total()
    train_ucfformer(tmp_path / "with", clips, *settings, resume=True)
    assert 0 < launches.total() - first < first  # the passes are remembered
    assert same_weights(tmp_path / "with", tmp_path / "without")


def test_a_kernel_that_only_evaluation_takes_is_checked_too(clips, device, tmp_path, monkeypatch):
    """The final evaluation folds the batch norms away, and takes `bias_act`."""
    monkeypatch.setattr(backend, "takes_kernels", lambda x: not backend.kernel_fault and x.numel() == 0)
    monkeypatch.setattr(backend, "choose", lambda operator, *_: choose_only("bias_act", operator))
    spoil(monkeypatch, batch_norm_output, one_percent_off)
    assert "(bias_act " in train(tmp_path / "run", clips, *SMALL, f"device={device}")["notes"][-1]


def choose_only(wanted, operator):
    kernels = operator == wanted and backend.current_backend() != "reference" and not backend.kernel_fault
    return "fused" if kernels else "reference"


def test_after_a_fault_runs_and_their_evaluation_take_no_kernel(clips, device, tmp_path, monkeypatch):
    settings = (*SMALL, f"device={device}", "validation=0.3")
    spoil(monkeypatch, batch_norm_output, does_not_fit)
    with use_backend("fused"), pytest.raises(InputError, match="shared memory"):
        train(tmp_path / "fused", clips, *settings)
    assert not (tmp_path / "fused").exists()

    note = train(tmp_path / "first", clips, *settings)["notes"][-1]
    assert re.search(r"batch_norm_act .*shared memory.*plain PyTorch", note)
    launches.clear()
    assert train(tmp_path / "second", clips, *settings)["notes"][-1] == note
    training.evaluate(tmp_path / "second", device=str(device))
    assert launches.total() == 0
    assert device.type == "cuda" or same_weights(tmp_path / "first", tmp_path / "second")
