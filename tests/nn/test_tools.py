"""Every module under the tools that change, copy or trace modules, on both kinds of kernel."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from fastfusion import layouts, nn, use_backend
from fastfusion.ops._dispatch import forced
from fastfusion.verify.calls import as_tuple

PAIR = layouts.Layout("five", (0,) * 5, tuple((joint,) for joint in range(5)), (0,), ())
MODULES = {
    "CSA": (lambda: nn.CSA(4, 2), (4, 3, 2)),
    "MAG": (lambda: nn.MAG(2, PAIR, 1), (2, 2, 5)),
    "MAA": (lambda: nn.MAA(4, 8, 3, heads=1, groups=2), (4, 2, 3)),
    "MAA by segment": (lambda: nn.MAA(8, 8, 3, heads=1, attention="segment", feed_forward="conv"), (8, 2, 3)),
    "ConvNormAct": (lambda: nn.ConvNormAct(2, 4, (3, 1), 0.1), (2, 3, 2)),
    "BatchNormAct": (lambda: nn.BatchNormAct(4, negative_slope=0.1), (4, 3)),
    "BetaAttention": (lambda: nn.BetaAttention(4, 2, learn_beta=True), (3, 4)),
    "AxisAttention": (lambda: nn.AxisAttention(4, 2, "time"), (2, 3, 4)),
    "FTMT": (lambda: nn.FTMT(4, 2, 1, 3), (2, 3, 4)),
    "MCANet": (nn.MCANet, (2, 3, 4)),
    "LinearAct": (lambda: nn.LinearAct(4, 3, gelu=True), (4,)),
}
each_module = pytest.mark.parametrize("name", MODULES)


@pytest.fixture(params=["cpu", "fused"])
def backend(request):
    return request.param


@pytest.fixture
def place(backend, device):
    return "cpu" if backend == "cpu" else device


def build(name, device="cpu", batch=3):
    torch.manual_seed(0)
    make, shape = MODULES[name]
    module = make()
    for weight in module.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return module.to(device).eval(), torch.randn(batch, *shape, device=device)


def layers(module):
    return [layer for layer in module.modules() if isinstance(layer._parameters.get("weight"), torch.Tensor)]


def assert_near(result, expected):
    assert_close(result, expected, rtol=1e-3, atol=1e-4)


def old_weight_norm(layer):
    with warnings.catch_warnings(action="ignore"):
        torch.nn.utils.weight_norm(layer)


REPARAMETRIZE = {
    "prune": (lambda layer: prune.l1_unstructured(layer, "weight", 0.3), lambda layer: prune.remove(layer, "weight")),
    "old weight norm": (old_weight_norm, torch.nn.utils.remove_weight_norm),
    "old spectral norm": (torch.nn.utils.spectral_norm, torch.nn.utils.remove_spectral_norm),
    "spectral norm": (
        parametrizations.spectral_norm,
        lambda layer: parametrize.remove_parametrizations(layer, "weight"),
    ),
}


@pytest.mark.parametrize("name", ["CSA", "MAA", "MAA by segment", "ConvNormAct", "BetaAttention", "FTMT"])
@pytest.mark.parametrize("tool", REPARAMETRIZE)
def test_a_reparametrized_checkpoint_gives_what_its_final_weights_do(name, tool):
    (saved, x), (loaded, _), (apply, remove) = build(name), build(name), REPARAMETRIZE[tool]
    chosen = layers(saved)
    for layer in (*chosen, *layers(loaded)):
        apply(layer)
    for weight in saved.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    loaded.load_state_dict(saved.state_dict())
    for layer in chosen:
        remove(layer)
    assert_near(y := loaded(x), saved(x))
    assert all(gradient is not None for gradient in torch.autograd.grad(y.sum(), list(loaded.parameters())))


class Adapter(torch.nn.Module):
    """As LoRA libraries wrap a layer: it still shows the weight, which no longer tells all."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    def __getattr__(self, name):
        return super().__getattr__(name) if name == "base" else getattr(self.base, name)

    def forward(self, x):
        return 2 * self.base(x)


@pytest.mark.parametrize("how", ["hook", "adapter", "forward"])
@pytest.mark.parametrize(
    ("name", "path"),
    [("CSA", "conv1x1"), ("CSA", "gn"), ("MAA", "projection"), ("MAA", "csa.conv3x3"), ("MAA", "merge.conv")],
)
def test_a_changed_layer_is_not_passed_over(name, path, how, backend, place):
    module, x = build(name, place, batch=1)
    doubled, layer = copy.deepcopy(module), module.get_submodule(path)
    for weight in doubled.get_submodule(path).parameters():
        weight.data *= 2
    if how == "hook":
        layer.register_forward_hook(lambda _, inputs, y: 2 * y)
    elif how == "adapter":
        module.set_submodule(path, Adapter(layer))
    else:
        layer.forward = lambda x: 2 * type(layer).forward(layer, x)
    with forced(backend):
        y = module(x)
    assert_near(y, use_backend("reference")(doubled)(x))


@pytest.mark.parametrize("options", [{"padding": 2, "dilation": 2}, {"padding": 1, "padding_mode": "reflect"}])
def test_another_convolution_keeps_its_settings(options):
    block, x = nn.ConvNormAct(2, 2), torch.randn(2, 2, 4, 4)
    block.conv = torch.nn.Conv2d(2, 2, 3, **options)
    assert_near(block(x), block.norm(block.conv(x)))
    (csa := nn.CSA(2, 1)).conv3x3 = block.conv
    y = csa(x)
    csa.conv3x3.register_forward_hook(lambda *_: None)
    assert torch.equal(y, csa(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["MAA", "MAA by segment", "BetaAttention"])
def test_dynamic_quantisation(name):
    module, x = build(name)
    y = torch.ao.quantization.quantize_dynamic(module, {torch.nn.Linear})(x)
    assert 0 < (y - module(x)).norm() < 0.05 * y.norm()


def test_a_pruned_attention_is_not_copied():
    prune.identity(module := torch.nn.MultiheadAttention(4, 2), "in_proj_weight")
    with pytest.raises(ValueError, match="pruned"):
        nn.BetaAttention.from_multihead_attention(module)


@each_module
def test_copies_and_the_meta_device(name):
    module, x = build(name)
    assert_close(pickle.loads(pickle.dumps(copy.deepcopy(module)))(x), expected := module(x), rtol=0, atol=0)
    with torch.device("meta"):
        empty = MODULES[name][0]().eval()
    assert as_tuple(empty(x.to("meta")))[0].shape == as_tuple(expected)[0].shape
    empty.load_state_dict(module.state_dict(), assign=True)
    assert_close(empty(x), expected, rtol=0, atol=0)


def saved_trace(module, x):
    torch.jit.save(torch.jit.trace(module, x, check_trace=False), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def exported(module, x):
    program = torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert "fastfusion" not in str(program.graph)
    return program.module()


def symbolic(module, x):
    return pickle.loads(pickle.dumps(torch.fx.symbolic_trace(torch.nn.Sequential(module))))


@each_module
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "trace",
    [saved_trace, exported, symbolic, lambda module, x: torch.fx.symbolic_trace(module)],
    ids=["jit.trace", "export", "fx", "fx of the module itself"],
)
def test_a_trace_takes_the_reference_and_any_batch_size(name, trace, device):
    (module, x), other = build(name, device), build(name, device, batch=5)[1]
    with use_backend("fused"):
        traced = trace(module, x)
    assert_near(traced(other), module(other))


@pytest.mark.filterwarnings("ignore")
def test_onnx(device):
    import onnxruntime

    (module, x), other = build("MAA", device), build("MAA", device, batch=5)[1]
    with use_backend("fused"):
        program = torch.onnx.export(module, (x,), dynamic_shapes=[{0: "batch"}], verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    assert_near(torch.from_numpy(session.run(None, {"x": other.cpu().numpy()})[0]), module(other).cpu())


@each_module
def test_transforms_and_the_flop_counter(name, device):
    module, x = build(name, device)

    def results():
        gradient = torch.func.grad(lambda sample: as_tuple(module(sample[None]))[0].square().sum())
        with FlopCounterMode(display=False) as counter:
            module(x)
        return torch.func.vmap(gradient)(x), counter.get_total_flops()

    per_sample, flops = use_backend("fused")(results)()
    as_tuple(module(x.requires_grad_()))[0].square().sum().backward()
    assert_near(per_sample, x.grad)
    assert flops == use_backend("reference")(results)()[1]
    assert (flops > 0) == (name not in ("BatchNormAct", "MCANet"))


@pytest.mark.parametrize("name", ["MAA", "BetaAttention", "FTMT"])
@pytest.mark.parametrize("keeps_ours", [False, True])
def test_selective_checkpointing_keeps_the_kernels(name, keeps_ours, backend, place):
    module, x = build(name, place, batch=1)

    def contexts():
        return create_selective_checkpoint_contexts(lambda _, op, *a, **k: keeps_ours and op.namespace == "fastfusion")

    def gradients(outputs):
        return torch.autograd.grad(as_tuple(outputs)[0].square().sum(), list(module.parameters()), allow_unused=True)

    with forced(backend) as ran:
        result = gradients(checkpoint(module.train(), x, use_reentrant=False, context_fn=contexts))
    assert backend in {taken for _, taken in ran}
    assert_close(result, gradients(module(x)), rtol=1e-3, atol=1e-3)


@each_module
def test_compiles_as_one_graph(name):
    torch.compiler.reset()
    module, x = build(name)
    assert_near(torch.compile(module, fullgraph=True, backend="eager")(x), module(x))
