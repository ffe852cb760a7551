"""`BatchNormAct` beside torch's batch norm and a leaky ReLU, under the same arguments and the same tools."""

import copy
import pickle

import pytest
import timm
import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import prune
from torch.optim.swa_utils import update_bn
from torch.testing import assert_close

from fastfusion import nn, use_backend
from fastfusion.ops._dispatch import forced

each_backend = pytest.mark.parametrize("backend", ["cpu", "fused"])


def pair(*arguments, **options):
    conv, norm = torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4, *arguments, **options)
    for x in (*norm.parameters(), *norm.buffers()):
        x.data.copy_(torch.rand(x.shape) + 0.5)
    theirs = torch.nn.Sequential(conv, norm, torch.nn.LeakyReLU(0.1))
    ours = torch.nn.Sequential(copy.deepcopy(conv), nn.BatchNormAct(4, *arguments, **options, negative_slope=0.1))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def assert_trains_alike(ours, theirs, device="cpu"):
    ours, theirs = ours.to(device), theirs.to(device)
    for step in range(3):
        x, results = torch.randn(3, 3, 2, 2, device=device) + step, []
        for model in (ours, theirs):
            if step == 2:
                model.eval()
            y = model(leaf := x.clone().requires_grad_())
            y.sin().sum().backward()
            results.append((y, leaf.grad, {name: w.grad for name, w in model.named_parameters()}))
        assert_close(*results, rtol=1e-4, atol=1e-4)
    state = ours.state_dict()
    assert_close({name: state[name] for name in theirs.state_dict()}, theirs.state_dict(), rtol=1e-4, atol=1e-5)


@each_backend
@pytest.mark.parametrize(
    "arguments", [(1e-3, 0.03), (1e-5, None), (1e-5, 0.1, False), (1e-5, 0.1, True, False), (1e-5, None, False, False)]
)
def test_torchs_arguments(arguments, backend, device):
    ours, theirs = pair(*arguments)
    with forced(backend) as ran:
        assert_trains_alike(ours, theirs, "cpu" if backend == "cpu" else device)
    assert set(ran) == {("batch_norm_act", backend)}
    assert list(ours.state_dict()) == list(theirs.state_dict())


def test_a_positional_slope_is_refused_and_an_eps_is_not():
    assert nn.BatchNormAct(8, 1e-3, 0.03).eps == 1e-3
    assert nn.BatchNormAct(8, eps=0.1).negative_slope == 1
    for slope in (0.0, 0.01, 0.2, 1.0):
        with pytest.raises(TypeError, match="negative_slope="):
            nn.BatchNormAct(8, slope)


def test_a_subclass_has_its_own_arguments():
    class Leaky(nn.BatchNormAct):
        def __init__(self, channels, slope, by_name):
            super().__init__(channels, negative_slope=slope) if by_name else super().__init__(channels, slope)

    assert Leaky(8, 0.2, True).negative_slope == 0.2
    with pytest.raises(TypeError, match="negative_slope="):
        Leaky(8, slope=0.2, by_name=False)


@pytest.mark.parametrize(("eps", "training"), [(0.0, True), (-1.0, False)])
def test_an_eps_that_torch_refuses(eps, training):
    with pytest.raises(ValueError, match="eps must be positive"):
        nn.BatchNormAct(4, eps=eps).train(training)(torch.ones(2, 4))


def each_norm(change):
    return lambda model: model.apply(lambda module: isinstance(module, _BatchNorm) and change(module))


def freeze_and_thaw(model):
    timm.utils.freeze(model)
    timm.utils.unfreeze(model)


def recompute(model):
    update_bn(torch.linspace(0, 9, 72).sin().view(2, 3, 3, 2, 2), model)


def to_group_norm(model):
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.BatchNorm2d):
                setattr(parent, name, torch.nn.GroupNorm(2, child.num_features))


def pin_in_evaluation(model):
    each_norm(lambda norm: setattr(norm.eval(), "train", lambda mode=True: None))(model)
    model.train()


def forget_statistics(norm):
    norm.track_running_stats, norm.running_mean, norm.running_var = False, None, None


def double_state(norm):
    norm.load_state_dict({name: 2 * x for name, x in norm.state_dict().items()})


TOOLS = {
    "freeze": timm.utils.freeze,
    "unfreeze": freeze_and_thaw,
    "update_bn": recompute,
    "SyncBatchNorm": torch.nn.SyncBatchNorm.convert_sync_batchnorm,
    "timm's SyncBatchNorm": timm.layers.convert_sync_batchnorm,
    "torch.func": torch.func.replace_all_batch_norm_modules_,
    "eval": each_norm(lambda norm: norm.eval()),
    "requires_grad_": each_norm(lambda norm: norm.requires_grad_(False)),
    "momentum": each_norm(lambda norm: setattr(norm, "momentum", 0.5)),
    "stop tracking": each_norm(lambda norm: setattr(norm, "track_running_stats", False)),
    "init": each_norm(lambda norm: torch.nn.init.constant_(norm.weight, 2)),
    "hook": each_norm(lambda norm: norm.register_forward_hook(lambda _, inputs, y: y - 1)),
    "prune": lambda model: prune.l1_unstructured(model[1], "weight", 0.5),
    "group norm": to_group_norm,
    "pinned mode": pin_in_evaluation,
    "test-time adaptation": each_norm(forget_statistics),
    "state dict": each_norm(double_state),
    "buffers": each_norm(lambda norm: [x.fill_(3) for x in norm.buffers()]),
    "cast": each_norm(lambda norm: norm.bfloat16().float()),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_has_the_same_effect(tool):
    ours, theirs = pair()
    for model in (ours, theirs):
        TOOLS[tool](model)
    if tool not in ("hook", "prune", "pinned mode"):  # which torch's own cannot copy either
        ours = pickle.loads(pickle.dumps(copy.deepcopy(ours)))
    assert_trains_alike(ours, theirs)
    assert set(ours.state_dict()) - set(theirs.state_dict()) <= {"1.num_batches_tracked"}
    assert f"eps={theirs[1].eps}" in repr(ours)
    ours.load_state_dict(theirs.state_dict())


def test_a_synchronised_norm_is_torchs_own_and_keeps_the_parameters():
    norm = nn.BatchNormAct(4, negative_slope=0.0)
    before = dict(norm.named_parameters())
    assert torch.nn.SyncBatchNorm.convert_sync_batchnorm(norm, process_group="a group") is norm
    assert isinstance(norm.layer, torch.nn.SyncBatchNorm)
    assert norm.layer.process_group == "a group"
    assert all(weight is before[name] for name, weight in norm.named_parameters(remove_duplicate=False))
    with pytest.raises(RuntimeError, match="SyncBatchNorm cannot weigh samples"):
        norm(torch.randn(3, 4), sample_weight=torch.ones(3))


def test_a_data_parallel_replica_uses_its_own_copies():
    timm.utils.freeze(model := pair()[0])
    norm, x = model[1], torch.randn(2, 4, 2, 2)
    replica = norm._replicate_for_data_parallel()  # the steps of `replicate`, which needs GPUs
    replica.layer = norm.layer._replicate_for_data_parallel()
    replica.weight, replica.bias = 2 * norm.weight, 2 * norm.bias
    assert_close(replica(x), 2 * norm(x))


def test_an_unfrozen_norm_takes_the_kernels_again():
    freeze_and_thaw(model := pair()[0])
    with forced("cpu") as ran:
        model(torch.randn(2, 3, 2, 2))
    assert ran == [("batch_norm_act", "cpu")]


@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 4), (4, 4, 2, 3, 2)])
def test_a_frozen_norm_takes_any_rank_a_residual_and_absent_samples(shape):
    norm = pair()[0][1]
    x, residual, options = torch.randn(shape), torch.randn(shape), {"sample_weight": torch.tensor([1.0, 0, 2, 1])}
    x[1], residual[1], options["input_bias"] = torch.nan, torch.nan, torch.randn(4)
    expected = norm.eval()(x, residual, **options)
    timm.utils.freeze(norm.train())
    assert_close(norm(x, residual, **options), expected)


@pytest.mark.parametrize("root", [False, True])
def test_a_traced_norm_still_obeys_eval(root):
    ours, theirs = pair()
    if root:
        ours[1] = torch.fx.symbolic_trace(ours[1])
    assert_trains_alike(ours if root else torch.fx.symbolic_trace(ours), theirs)


def test_the_meta_device():
    norm = torch.nn.utils.skip_init(nn.BatchNormAct, 4, device="meta", dtype=torch.float64)
    assert norm(torch.empty(2, 4, device="meta", dtype=torch.float64)).is_meta
    norm.to_empty(device="cpu").reset_parameters()
    assert_close(norm.state_dict(), torch.nn.BatchNorm1d(4).double().state_dict())


@pytest.mark.parametrize(
    "change",
    [
        lambda block: None,
        lambda block: prune.l1_unstructured(block.conv, "weight", 0.5),
        lambda block: torch.nn.utils.parametrizations.spectral_norm(block.conv),
        lambda block: block.norm.register_forward_hook(lambda _, inputs, y: 2 * y),
        lambda block: setattr(block.norm, "negative_slope", 0.5),
        timm.utils.freeze,
    ],
    ids=["plain", "pruned", "spectral norm", "hook", "slope", "frozen"],
)
def test_folding_changes_no_result(change):
    first, second, x = nn.ConvNormAct(3, 3, (3, 3), 0.1), nn.ConvNormAct(3, 3, (3, 3)), torch.randn(2, 3, 4, 4)
    second.conv = first.conv
    model = torch.nn.Sequential(first, second)
    model(x)
    change(first)
    with use_backend("reference"):
        expected = model.eval()(x)
    nn.fold_batch_norms(model)
    assert_close(model(x), expected)
