import copy

import pytest
import torch
from torch.nn import functional as F

from fastfusion import layouts, models, use_backend
from fastfusion.kernels.runtime.launch import launches

# Few joints keep the interpreter quick. The parts interleave, so the model has to sort them.
STICK = layouts.Layout("stick", (0, 0, 0, 0, 0, 1), ((0,), (1, 5), (2,), (3,), (4,)), (0,), ())
SMALL_DATA = {"joint_embedding": True, "bones_and_motion": True, "keep_parts": True, "time_bins": 3}
ABLATIONS = [
    {"attention": "segment", "learn_beta": True},
    {"activation": "tanh", "position": "sinusoidal"},
    {"activation": "relu", "position": "none", "feed_forward": "conv"},
    {"beta": 0.0, **SMALL_DATA},
]


def small(widths=(8, 16), **options):
    model = models.MAFormer(5, STICK, widths=widths, groups=2, heads=2, **options)
    with torch.no_grad():  # initial ones and zeros would hide a misplaced weight
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model


def step(model, x, **options):
    """Logits, gradients and running statistics after one training pass of a copy."""
    model = copy.deepcopy(model)
    logits = model(x, **options)
    F.cross_entropy(logits, torch.arange(len(x), device=x.device) % 5).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    return {"logits": logits.detach(), **gradients, **dict(model.named_buffers())}


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 5_989_988),
        ({"mag": False}, 5_941_268),
        ({"mag": False, "groups": 4}, 6_119_924),
        ({"mag": False, "groups": 8}, 5_977_140),
        ({"mag": False, "groups": 32}, 5_932_212),
        ({"mag": False, "feed_forward": "conv"}, 6_233_588),
    ],
)
def test_parameter_counts_are_the_papers(options, count):
    assert sum(weight.numel() for weight in models.MAFormer(60, **options).parameters()) == count


@pytest.mark.parametrize("options", [{}, *({"mag": False, "widths": (8,)} | more for more in ABLATIONS)], ids=str)
def test_backends_agree_on_logits_gradients_and_statistics(options, device):
    model, x = small(**options).to(device), torch.randn(2, 3, 12, 6, 1, device=device)
    launches.clear()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), use_backend("fused"):
        result = step(model, x)
    with use_backend("reference"):
        exact = step(model.double(), x.double())
    torch.testing.assert_close(result, exact, rtol=1e-4, atol=2e-5, check_dtype=False)
    if not options:
        assert launches["csa_output"] == launches["csa_input_gradient"] == 4
        assert launches["map_from_scores"] == launches["score_gradients"] == 2
        assert launches["batch_norm_output"] == launches["batch_norm_gradient_sums"] == 9
        assert launches["batch_norm_input_gradient"] == 7  # CSA does that step for the norm behind it


def test_a_block_follows_its_formulas():
    block, x = small().double().blocks[1], torch.randn(3, 8, 4, 36, dtype=torch.float64)
    maa = block.maa

    def norm(layer, z):
        return F.batch_norm(z, None, None, layer.weight, layer.bias, training=True)

    def conv_norm(layer, z):
        return norm(layer.norm, layer.conv(z))

    g = block.mag(x)
    residual = conv_norm(maa.shortcut, g)
    heads = torch.einsum("bhuw,bcsw->bhcsu", maa.attention_map(g), g).flatten(1, 2)
    z1 = F.leaky_relu(conv_norm(maa.merge, heads) + residual, 0.1)
    z2 = F.leaky_relu(norm(maa.feed_forward, maa.csa(z1)) + residual, 0.1)
    expected = F.leaky_relu(conv_norm(block.temporal, z2) + conv_norm(block.shortcut, z2), 0.1)
    torch.testing.assert_close(block(x), expected)
    assert (maa.merge.conv.kernel_size, block.temporal.conv.kernel_size) == ((1, 5), (3, 1))


def test_tokens_are_frames_of_joints_sorted_by_part():
    model, seen = small(), []
    model.embedding.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    x = torch.randn(2, 3, 8, 6, 2)
    model(x)
    assert seen[0].shape == (4, 3, 2, 36)
    torch.testing.assert_close(seen[0][3, :, 1, 6:12], x[1, :, 7, [0, 1, 5, 2, 3, 4], 1])
    torch.testing.assert_close(seen[0][:, :, 1, 30:], seen[0][:, :, 1, 6:12])  # the last frame fills the segment


def test_bones_and_motion_are_further_channels():
    model, seen, x = small(bones_and_motion=True), [], torch.randn(1, 3, 6, 6, 1)
    model.input_norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].reshape(3, 3, 6, 6)))
    model(x)
    joint, bone, motion = seen[0][..., 2]  # joint 5, whose parent is joint 1
    torch.testing.assert_close((joint, bone), (x[0, :, :, 5, 0], x[0, :, :, 5, 0] - x[0, :, :, 1, 0]))
    torch.testing.assert_close(motion, F.pad(joint.diff(), (0, 1)))


@pytest.mark.parametrize(("segments", "bins"), [(4, 2), (4, 3), (2, 5), (3, 1)])
def test_features_are_means_over_each_part_and_span(segments, bins):
    model, seen = small(keep_parts=True, time_bins=bins), []
    model.blocks[-1].register_forward_hook(lambda *call: seen.append(call[2]))
    features = model.features(torch.randn(1, 3, 6 * segments, 6, 1)).view(bins, 5, 16)
    spans = seen[0][0].repeat_interleave(bins, 1).view(16, bins, segments * 6, 6)
    for part, joints in enumerate([[0], [1, 2], [3], [4], [5]]):
        torch.testing.assert_close(features[:, part], spans[..., joints].mean((2, 3)).T)


@pytest.mark.parametrize("options", [{}, SMALL_DATA], ids=["paper", "small data"])
@pytest.mark.parametrize("frames", [1, 7, 30])
def test_any_frame_count(frames, options):
    assert small(**options).eval()(torch.randn(1, 3, frames, 6, 1)).isfinite().all()


def padded_batch():
    x = torch.randn(4, 3, 6, 6, 3, dtype=torch.float64)
    x[0, ..., 1:] = x[1, ..., 0] = x[2] = x[3, ..., 2] = 0
    return x  # five bodies in twelve slots


@pytest.mark.parametrize("bodies", [5, 8, 11, 12])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", [{}, SMALL_DATA], ids=["paper", "small data"])
def test_skipping_absent_bodies_changes_nothing(bodies, training, options):
    model, x, sizes = small(**options).double().train(training), padded_batch(), []
    dense = step(model, x)
    model.embedding.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    torch.testing.assert_close(step(model, x, bodies=bodies), dense, rtol=1e-9, atol=1e-11)
    assert sizes == [min(bodies + 1, 12)]


def test_skipping_absent_bodies_on_the_kernels(device):
    model, x = small((8,), mag=False).double().to(device), padded_batch().to(device)
    with use_backend("reference"):
        dense = step(model, x)
    with use_backend("fused"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        result = step(model.float(), x.float(), bodies=5)
    torch.testing.assert_close(result, dense, rtol=1e-4, atol=2e-5, check_dtype=False)


def test_too_few_bodies_is_an_error():
    with pytest.raises(RuntimeError, match="more bodies"):
        small().double()(padded_batch(), bodies=4)


def test_rounded_body_counts_are_few_and_never_too_small():
    rounded = [models.round_up_bodies(bodies, 64) for bodies in range(65)]
    assert all(bodies <= bound <= min(bodies + 3, 64) for bodies, bound in enumerate(rounded))
    assert len(set(rounded)) == 17


def test_the_weights_can_be_made_channels_last():
    model, x = small().eval(), torch.randn(1, 3, 6, 6, 1)
    torch.testing.assert_close(model(x), model.to(memory_format=torch.channels_last)(x))


@pytest.mark.gpu
def test_compiles_with_cuda_graphs_from_the_first_call(monkeypatch):
    monkeypatch.setattr("fastfusion.kernels.common.rope._tables", {})
    model, x = small((8,), mag=False).cuda().eval(), torch.randn(2, 3, 6, 6, 1, device="cuda")
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        results = [compiled(x).clone() for _ in range(3)]
        torch.testing.assert_close(results, [model(x)] * 3, rtol=1e-2, atol=1e-3)  # cuDNN may take TF32


@pytest.mark.parametrize("options", [{}, SMALL_DATA], ids=["paper", "small data"])
def test_folding_keeps_the_function(options):
    model, x = small(**options), torch.randn(3, 3, 12, 6, 2)
    model(x)
    expected = model.eval()(x)
    assert model.fold_batch_norm().embedding.norm is None
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("attention", ["pooled", "segment"])
def test_maps_come_in_the_layouts_joint_order(attention):
    model, x = small(mag=False, attention=attention).eval(), torch.randn(1, 3, 6, 6, 2)
    inputs = []
    model.blocks[0].register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    maps = model.attention_maps(x)
    assert [tuple(map.shape) for map in maps] == [(1, 2, 2, 6, 6, 6, 6)] * 2
    flat = model.blocks[0].maa.attention_map(inputs[0])
    torch.testing.assert_close(maps[0][0, :, :, 1, 5, 4, 2], flat[:, :, 6 + 2, 24 + 3])


def test_compiles_as_one_graph(device):
    model, x = small((8,)).to(device), torch.randn(2, 3, 6, 6, 1, device=device)
    with use_backend("fused"):
        expected = step(model, x)
        model.compile(fullgraph=True, backend="aot_eager")
        model(x).sum().backward()
        torch.testing.assert_close(model.embedding.norm.running_var, expected["embedding.norm.running_var"])
        torch.testing.assert_close(model(x), expected["logits"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"attention": "full"}, "attention"),
        ({"attention": "segment", "activation": "tanh"}, "activation"),
        ({"widths": (20,), "groups": 4}, "multiple of 8"),
        ({"widths": (24,)}, "groups"),
        ({"widths": ()}, "at least one width"),
        ({"beta": 0.0, "learn_beta": True}, "beta"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        models.MAFormer(5, **options)


def test_a_wrong_input_shape_is_named():
    with pytest.raises(ValueError, match=r"x must have shape \[B, 3, T, 6, P\]"):
        small()(torch.randn(1, 3, 6, 25, 1))
