import pytest
import torch
from torch.nn import MultiheadAttention
from torch.testing import assert_close

from fastfusion import nn, ops, use_backend
from fastfusion.kernels.runtime.launch import launches


@pytest.fixture(params=["reference", "fused"])
def backend(request):
    before = launches.total()
    with use_backend(request.param):
        yield
    assert (launches.total() > before) == (request.param == "fused")


def trained(device, batch_first=True, **options):
    module = MultiheadAttention(16, 2, batch_first=batch_first, device=device, **options)
    for parameter in module.parameters():  # its biases start at zero
        torch.nn.init.normal_(parameter, std=0.3)
    return module


def assert_same_function(out, module, expected, original):
    assert_close(out, expected)
    gradients = [
        torch.autograd.grad(y.sin().sum(), list(m.parameters())) for y, m in ((out, module), (expected, original))
    ]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("bias", "causal"), [(True, False), (False, True)])
@pytest.mark.parametrize("batch_first", [True, False])
def test_beta_attention_takes_over_multihead_attention(batch_first, bias, causal, backend, device):
    original, x = trained(device, batch_first, bias=bias), torch.randn(2, 7, 16, device=device)
    x = x if batch_first else x.transpose(0, 1)
    padding = torch.arange(7, device=device) >= torch.tensor([[7], [4]], device=device)
    future = torch.ones(7, 7, dtype=torch.bool, device=device).triu(1) if causal else None
    module = nn.BetaAttention.from_multihead_attention(original, causal=causal)
    expected, _ = original(x, x, x, key_padding_mask=padding, attn_mask=future)
    assert_same_function(module(x, ~padding), module, expected, original)


@pytest.mark.parametrize("axis", ["time", "modality"])
def test_axis_attention_takes_over_multihead_attention(axis, backend, device):
    original, x = trained(device), torch.randn(2, 3, 3, 16, device=device)
    swap = (lambda y: y) if axis == "time" else (lambda y: y.transpose(1, 2))
    lines = swap(x).flatten(0, 1)
    module = nn.AxisAttention.from_multihead_attention(original, axis)
    assert_same_function(module(x), module, swap(original(lines, lines, lines)[0].view(x.shape)), original)


def test_taking_over_copies_and_keeps_dtype_mode_and_freezing():
    original = trained("cpu", dtype=torch.float64).eval()
    original.in_proj_weight.requires_grad_(False)
    module = nn.BetaAttention.from_multihead_attention(original)
    assert [p.requires_grad for p in module.parameters()] == [False, True, True, True]
    assert {p.dtype for p in module.parameters()} == {torch.float64}
    assert not module.training
    assert not {p.data_ptr() for p in module.parameters()} & {p.data_ptr() for p in original.parameters()}


@pytest.mark.parametrize("options", [{"kdim": 8}, {"add_bias_kv": True}, {"add_zero_attn": True}])
def test_what_cannot_be_taken_over_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        nn.BetaAttention.from_multihead_attention(trained("cpu", **options))


def test_dropout_is_not_dropped_silently():
    with pytest.warns(UserWarning, match="dropout"):
        nn.AxisAttention.from_multihead_attention(trained("cpu", dropout=0.1), "time")


def test_a_learned_beta_starts_at_beta_and_trains(backend, device):
    fixed, learned = (nn.BetaAttention(16, 2, beta=3.0, learn_beta=learn).to(device) for learn in (False, True))
    learned.load_state_dict(fixed.state_dict(), strict=False)
    x = torch.randn(2, 5, 16, device=device)
    out = learned(x)
    assert_close(out, fixed(x))
    assert torch.autograd.grad(out.square().sum(), learned.log_beta)[0].abs().min() > 0


def test_absent_tokens_reach_neither_outputs_nor_weights(backend, device):
    module, x = nn.AxisAttention(16, 2, "modality").to(device), torch.randn(2, 3, 4, 16, device=device)
    mask = torch.ones(2, 3, 4, dtype=torch.bool, device=device)
    x[:, 1], mask[:, 1] = torch.nan, False
    out = module(x, mask)
    assert not out[:, 1].any()
    assert_same_function(out[:, ::2], module, module(x[:, ::2]), module)


def test_mcanet_leaves_out_pairs_that_never_meet(backend, device):
    x = torch.randn(1, 3, 2, 8, device=device)
    mask = torch.tensor([[[True, False], [False, True], [True, True]]], device=device)
    fused, similarity = nn.MCANet()(x, mask)
    assert_close((fused, similarity), ops.align_modalities(x, mask=mask))
    assert_close(nn.MCANet.loss(similarity, mask), ops.contrastive_loss(similarity[:, 1:]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.BetaAttention(10, 3), "multiple of heads"),
        (lambda: nn.BetaAttention(6, 2), "even head size"),
        (lambda: nn.BetaAttention(8, 2, beta=0, learn_beta=True), "beta must be finite and positive"),
        (lambda: nn.AxisAttention(8, 2, "space"), "axis must be"),
        (lambda: nn.BetaAttention(8, 2)(torch.zeros(1, 3, 4)), r"x must have shape \[B, L, 8\]"),
        (lambda: nn.AxisAttention(8, 2, "time")(torch.zeros(1, 2, 3, 8), torch.ones(1, 2).bool()), "mask must have"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
