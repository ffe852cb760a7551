"""Fusion across modules: it happens, and neither results nor hooks can tell."""

import copy
from collections import Counter

import pytest
import torch

from fastfusion import layouts, nn, use_backend
from fastfusion.backend import without
from fastfusion.bench import traffic
from fastfusion.kernels.runtime.launch import launches, recording
from fastfusion.models.backbones import ResNet
from fastfusion.models.maformer import Block
from fastfusion.ops._dispatch import forced

STAR = layouts.Layout("star", (0,) * 5, tuple((joint,) for joint in range(5)), (0,), ())
PRODUCTS = {"aten.mm", "aten.addmm", "aten.addmm_", "aten.bmm", "aten.convolution", "aten.convolution_backward"}


def activation(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, memory_format=torch.channels_last).requires_grad_()


def stray_passes(module, x, least=None):
    """PyTorch's launches, other than products, that move at least `least` bytes (by default x's)."""
    names = [name for name, size in traffic.step(module, x) if size >= (least or x.nbytes)]
    return Counter(name for name in names if name.startswith("aten.") and name not in PRODUCTS)


@pytest.mark.parametrize("width", [64, 128])
def test_a_blocks_step_has_no_copy_or_elementwise_pass(width):
    block = Block(64, width, layouts.resolve("ntu25"), True, 16)
    assert stray_passes(block, activation(64, 64, 20, 150)) == {}


def test_a_hook_brings_back_only_the_pass_that_it_needs():
    block = Block(64, 64, layouts.resolve("ntu25"), True, 16)
    block.maa.register_forward_hook(lambda *_: None)
    assert stray_passes(block, activation(64, 64, 20, 150)) == {"aten.add": 1}


def test_the_encoders_layers_add_no_copy_or_elementwise_pass():
    z = torch.empty(1024, 3, 8, 256, dtype=torch.bfloat16, requires_grad=True)
    assert stray_passes(nn.FTMT(256, layers=1), z) == stray_passes(nn.FTMT(256, layers=3), z)


@pytest.mark.parametrize("shift", [False, True])
def test_resnet_adds_gradients_only_behind_its_stem(shift):
    model = ResNet("resnet18", temporal_shift=shift, weights="random")
    assert stray_passes(model, torch.empty(1, 2, 3, 32, 32), least=1)["aten.add"] == 1


def test_traffic_charges_each_tensor_once():
    x = activation(4, 64, 32, 32)
    sizes = dict(traffic.step(nn.BatchNormAct(64), x))
    passes = {name: round(size / x.nbytes) for name, size in sizes.items() if size >= x.nbytes}
    assert list(passes.values()) == [1, 2, 2, 3]  # moments, output, gradient sums, dx


def gradients(module, x, backend, hooked=None):
    """The gradients of x and the weights, and the output of the submodule `hooked` with its gradient."""
    module, x, seen = copy.deepcopy(module), x.clone().requires_grad_(), []
    if hooked:
        module.get_submodule(hooked).register_forward_hook(lambda _, inputs, output: seen.append(output))
    with use_backend(backend), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        y = module(x).mul_(2)  # an output may be changed in place
    assert len(seen) == bool(hooked)
    incoming = torch.linspace(-1, 1, y.numel(), device=x.device).sin_().view(y.shape)
    return *seen, *torch.autograd.grad(y, [*seen, x, *module.parameters()], incoming)


def assert_backends_agree(module, x, hooked=None):
    results = (gradients(module, x, backend, hooked) for backend in ("fused", "reference"))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("hooked", ["maa", "maa.csa", "maa.feed_forward", "maa.shortcut", "maa.shortcut.norm"])
def test_a_hook_sees_its_output_and_the_whole_gradient(hooked, device):
    block = Block(4, 8, STAR, False, 2, heads=1).to(device)
    assert_backends_agree(block, torch.randn(2, 4, 2, 30, device=device), hooked)


@pytest.mark.parametrize("training", [True, False])
def test_maa_alone_on_a_contiguous_input(training, device):
    launches.clear()
    module = nn.MAA(8, 8, 5, heads=1, groups=2).to(device).train(training)
    assert_backends_agree(module, torch.randn(2, 8, 2, 5, device=device))
    assert (launches["batch_norm_gradient_sums"], launches["batch_norm_input_gradient"]) == (2, 1)


def test_a_subclasss_forward_is_not_passed_over(device):
    class Negated(nn.MAA):
        def forward(self, x, **options):
            return -super().forward(x, **options)

    block, x = Block(8, 8, STAR, False, 2, heads=1).to(device), torch.randn(2, 8, 2, 30, device=device)
    block.maa.__class__ = Negated
    z = block.maa(x)
    torch.testing.assert_close(block(x), block.temporal(z, z))


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_each_norm_counts_each_training_batch_once(backend, device):
    module, x = nn.MAA(4, 8, 2, heads=1, groups=2).to(device), torch.randn(2, 4, 1, 2, device=device)
    with use_backend(backend):
        module(x)
        torch.no_grad()(module)(x)
        module.eval()(x)
    assert [int(count) for name, count in module.named_buffers() if name.endswith("tracked")] == [2, 2, 2]


def test_a_batch_counter_on_another_device_is_counted_outside_the_kernel(device):
    norm, x = nn.BatchNormAct(8).to(device), torch.randn(4, 8, device=device)
    norm.num_batches_tracked = counter = torch.tensor(0, device="cpu" if x.is_cuda else "meta")
    with use_backend("fused"), recording() as recorded:
        torch.testing.assert_close(norm(x), torch.nn.functional.batch_norm(x, None, None, training=True))
    (statistics,) = (launch for launch in recorded.launches if launch.name == "batch_norm_statistics")
    assert {argument.device for argument in statistics.arguments if isinstance(argument, torch.Tensor)} == {x.device}
    assert counter._version == 1  # a meta tensor has no value, but counts the changes made to it


def test_without_fusions_the_operators_run_one_by_one(device):
    module, x = nn.MAA(8, 8, 5, heads=1, groups=2).to(device), torch.randn(2, 8, 2, 5, device=device)
    with without("fusions"), forced("fused") as ran:
        module(x)
    assert [name for name, backend in ran if backend == "fused"] == [
        "pooled_attention_packed",
        "batch_norm_act",
        "csa",
        "batch_norm_act",
    ]
    with forced("fused") as ran:
        module(x)
    assert ran == [("projected_attention", "fused"), ("batch_norm_act", "fused"), ("normalised_csa", "fused")]


def test_two_resnet_blocks_with_an_absent_frame(device):
    model = ResNet("resnet18", temporal_shift=True, weights="random").to(device)
    model.blocks = model.blocks[1:3]
    torch.nn.init.normal_(model.blocks[0].branch[-1].norm.weight)  # timm starts it at zero
    model.register_forward_pre_hook(lambda _, inputs: (*inputs, torch.tensor([[True, False, True]], device=device)))
    assert_backends_agree(model, torch.rand(1, 3, 3, 16, 16, device=device))
