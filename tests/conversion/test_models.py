"""Tiny configurations of the real libraries: each converts in one line, and nothing but its speed can tell."""

import copy
import io
import pickle
from functools import partial
from unittest import mock

import pytest
import timm
import torch
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import fastfusion
from fastfusion.bench.peers.ema import ema_network
from fastfusion.ops._dispatch import forced

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested|torch.jit)", "ignore::torch.jit.TracerWarning")


class Translator(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.transformer = torch.nn.Transformer(8, 2, 1, 1, 16, dropout, batch_first=True)

    def forward(self, x):
        causal, padding = torch.ones(3, 3).triu(1).bool(), (torch.arange(5) > 3).expand(x.shape[0], 5)
        return self.transformer(x, x[:, :3], tgt_mask=causal, memory_key_padding_mask=padding, tgt_is_causal=True)


vit = partial(timm.models.VisionTransformer, 8, 4, num_classes=3, embed_dim=8, depth=1, num_heads=2)
swin = partial(
    timm.models.SwinTransformer, 8, 2, num_classes=3, embed_dim=8, depths=(2,), num_heads=(2,), window_size=2
)
MODELS = {
    "Transformer": (Translator, (5, 8), 3),
    "ViT": (vit, (3, 8, 8), 1),
    "Swin": (partial(swin, drop_path_rate=0.0), (3, 8, 8), 2),
    "EMA": (partial(ema_network, (4, 16), 3), (3, 12, 8), 1),
}
each_model = pytest.mark.parametrize("name", MODELS)


def build(name, **options):
    make, shape, _ = MODELS[name]
    original = make(**options)
    for weight in original.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    fastfusion.convert(converted := copy.deepcopy(original))
    return converted, original, torch.randn(3, *shape)


def assert_near(result, expected):
    assert_close(result, expected, rtol=1e-3, atol=1e-4)


@pytest.fixture
def on_kernels():
    """Models this small would be left to PyTorch."""
    with forced("cpu") as ran:
        yield ran


def our_calls(work):
    with forced("cpu") as ran:
        work()
    assert {backend for _, backend in ran} <= {"cpu"}
    return len(ran)


def step(model, x):
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    y = model(x := x.clone().requires_grad_())
    y.sin().mean().backward()
    optimiser.step()
    return y, x.grad, [weight.grad for weight in model.parameters()], model.state_dict()


@each_model
@pytest.mark.parametrize("kernels", [True, False], ids=["kernels", "as chosen"])
def test_trains_and_infers_as_the_original(name, kernels, request):
    converted, original, x = build(name)
    if kernels:
        request.getfixturevalue("on_kernels")
    assert_near(step(converted, x), step(original, x))
    with torch.inference_mode():
        assert_near(converted.eval()(x), original.eval()(x))
    assert our_calls(lambda: converted.train()(x)) == MODELS[name][2]


@pytest.mark.parametrize(
    ("name", "rate"), [("Transformer", "dropout"), ("ViT", "attn_drop_rate"), ("Swin", "attn_drop_rate")]
)
def test_the_same_seed_gives_the_same_dropout(name, rate, on_kernels):
    *models, x = build(name, **{rate: 0.3})
    assert_near(*((torch.manual_seed(1), step(model, x))[1] for model in models))


@pytest.mark.parametrize(("name", "batch"), [("Transformer", 256), ("ViT", 256), ("Swin", 64), ("EMA", 1)])
@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the thresholds depend on the processor"
)
def test_a_large_batch_takes_the_kernels_by_itself(name, batch):
    converted, _, x = build(name)
    x = x[:1].repeat_interleave(batch * torch.get_num_threads(), 0)
    assert any(node.name().startswith("cpu_") for node in graph_of(converted(x).grad_fn))


def graph_of(root):
    found = [root]
    for node in found:
        found += [parent for parent, _ in node.next_functions if parent is not None and parent not in found]
    return found


@each_model
def test_trains_on_the_triton_kernels(name, device):
    converted, original, x = (part.to(device) for part in build(name))
    with forced("fused") as ran, torch.device(device), torch.backends.cudnn.flags(enabled=False):
        assert_near(step(converted, x[:1]), step(original, x[:1]))
    assert [backend for _, backend in ran] == ["fused"] * MODELS[name][2]


def described(model):
    modules = [(module, {name: id(value) for name, value in vars(module).items()}) for module in model.modules()]
    tensors = [
        (name, id(x), x._version, x.requires_grad, x.grad) for name, x in model.state_dict(keep_vars=True).items()
    ]
    return modules, tensors, torch.get_rng_state().tolist()


@each_model
def test_nothing_else_changes_and_revert_restores_the_rest(name):
    _, model, x = build(name)
    hook = mock.Mock(return_value=None)
    for index, module in enumerate(model.modules()):
        module.training = bool(index % 2)
        if list(module.children()):
            module.register_forward_hook(hook)
    next(model.parameters()).requires_grad_(False)
    before, classes = described(model), [type(module) for module in model.modules()]
    with torch.inference_mode(), torch.autocast("cpu"), fastfusion.use_backend("fused"):
        report = fastfusion.convert(model)
    assert (len(report.changed), report.left, hook.call_count) == (MODELS[name][2], {}, 0)
    assert described(model)[1:] == before[1:]
    assert all(isinstance(module, kind) for module, kind in zip(model.modules(), classes, strict=True))
    again = fastfusion.convert(model)
    assert (again.changed, again.left.keys()) == ({}, report.changed.keys())
    assert fastfusion.revert(model).changed.keys() == report.changed.keys()
    assert (described(model), [type(module) for module in model.modules()]) == (before, classes)
    assert our_calls(lambda: model(x)) == 0


@each_model
def test_copies_stay_converted_and_checkpoints_load_both_ways(name):
    converted, original, x = build(name)
    other = pickle.loads(pickle.dumps(copy.deepcopy(converted)))
    other.load_state_dict(original.state_dict())
    original.load_state_dict(other.state_dict())
    assert our_calls(lambda: assert_near(other(x), original(x))) == MODELS[name][2]
    fastfusion.revert(other)
    assert b"fastfusion.conversion" not in (saved := pickle.dumps(other))
    assert b"fastfusion.nn" not in saved


@each_model
def test_on_the_meta_device(name):
    with torch.device("meta"):
        model = MODELS[name][0]()
        assert len(fastfusion.convert(model).changed) == MODELS[name][2]
    assert all(weight.is_meta for weight in model.parameters())


@each_model
def test_compiles_as_one_graph(name, on_kernels):
    torch.compiler.reset()
    converted, original, x = build(name)
    converted.compile(fullgraph=True, backend="eager")
    assert_near(step(converted, x), step(original, x))
    assert [backend for _, backend in on_kernels] == ["cpu"] * MODELS[name][2]


@each_model
def test_exports_with_a_free_batch_size(name):
    converted, original, x = build(name)
    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(converted.eval(), (x[:2],), dynamic_shapes=shapes, strict=name == "ViT")
    assert "fastfusion" not in str(program.graph)
    assert_near(program.module()(x), original.eval()(x))


@pytest.mark.parametrize("name", ["ViT", "EMA"])
@pytest.mark.filterwarnings("ignore")
def test_exports_to_onnx(name):
    import onnxruntime

    converted, original, x = build(name)
    program = torch.onnx.export(converted.eval(), (x[:2],), dynamic_shapes=[{0: "batch"}], verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_near(torch.from_numpy(y), original.eval()(x))


@pytest.mark.parametrize("name", ["ViT", "Swin"])
@pytest.mark.parametrize("tool", ["script", "trace", "fx"])
def test_torchscript_and_fx(name, tool):
    converted, original, x = build(name)
    if tool == "fx":
        traced = timm.models.create_feature_extractor(converted, ["head"])
        return assert_near(traced(x)["head"], original(x))
    traced = torch.jit.script(converted) if tool == "script" else torch.jit.trace(converted, x, check_trace=False)
    torch.jit.save(traced, io.BytesIO())
    return assert_near(traced(x), original(x))


@pytest.mark.parametrize("fused_attn", [False, True])
@pytest.mark.parametrize("options", [{}, {"qk_norm": True, "scale_norm": True, "norm_layer": torch.nn.LayerNorm}])
def test_timms_options(options, fused_attn, on_kernels):
    original = timm.layers.Attention(8, 2, attn_head_dim=6, attn_drop=0.5, **options).eval()
    original.fused_attn, original.scale = fused_attn, 2.0
    converted = copy.deepcopy(original)
    assert fastfusion.convert(converted).changed
    x, visible = torch.randn(2, 3, 8), torch.ones(3, 3).tril().bool()
    for given in ({}, {"attn_mask": visible}, {"is_causal": True}):
        assert_near(converted(x, **given), original(x, **given))
    for module in (converted, original):
        module.attn_drop.train()  # as for Monte Carlo dropout, which only timm's unfused branch obeys
        assert torch.equal(module(x), module(x)) == fused_attn


@pytest.mark.parametrize(("name", "path"), [("Swin", "layers.0.blocks.1.attn.softmax"), ("EMA", "6.softmax")])
def test_a_hook_on_an_inner_layer_still_sees_and_changes_it(name, path, on_kernels):
    converted, original, x = build(name)
    for model in (converted, original):
        handle = model.get_submodule(path).register_forward_hook(lambda _, inputs, y: y.flip(-1))
    assert_near(converted(x), expected := original(x))
    handle.remove()
    assert not torch.allclose(expected, original(x), atol=1e-3)


@pytest.mark.parametrize(("name", "path"), [("ViT", "blocks.0.attn.qkv"), ("EMA", "6.conv3x3")])
def test_pruning_after_converting(name, path, on_kernels):
    converted, original, x = build(name)
    for model in (converted, original):
        prune.l1_unstructured(model.get_submodule(path), "weight", 0.5)
        step(model, x)
    assert_near(converted(x), original(x))


@pytest.mark.parametrize("first", ["convert", "parametrize"])
def test_a_parametrized_attention(first):
    module, x = torch.nn.MultiheadAttention(8, 2), torch.randn(3, 2, 8)
    if first == "convert":
        fastfusion.convert(module)
    parametrizations.weight_norm(module, "in_proj_weight")
    expected, _ = module(x, x, x)
    fastfusion.convert(module)
    assert our_calls(lambda: assert_near(module(x, x, x, need_weights=False)[0], expected)) == 1
    fastfusion.revert(module)
    parametrize.remove_parametrizations(module, "in_proj_weight")
    assert type(module) is torch.nn.MultiheadAttention
