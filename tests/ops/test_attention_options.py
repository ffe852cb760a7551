"""What the options of `beta_attention` mean. The contract suite holds the kernels to the reference."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from fastfusion import nn, ops, reference, use_backend
from fastfusion.ops._dispatch import forced
from fastfusion.reference import dropout
from fastfusion.reference.rope import rope_angles
from fastfusion.verify import Case, check
from tests.cudnn_stand_in import standing_in_for_cudnn

BACKENDS = ["reference", "cpu", "fused"]


@pytest.fixture
def place(backend, device):
    """The backend is in force, and this is its device."""
    with forced(backend) as ran:
        yield device if backend == "fused" else torch.device("cpu")
    assert {form for _, form in ran} == {backend}


@pytest.mark.parametrize("backend", BACKENDS)
def test_decoding_with_a_cache_equals_the_last_rows(place):
    q, (k, v) = torch.randn(1, 4, 40, 8, device=place), torch.randn(2, 1, 2, 40, 8, device=place)
    options = {"sinks": torch.randn(4, device=place), "rope": "half", "window": 9}
    full = ops.beta_attention(q, k, v, causal=True, **options)

    def decode(first, last, cached, **changes):
        out = ops.beta_attention(q[:, :, first:last], k[:, :, cached], v[:, :, cached], **options | changes)
        assert_close(out, full[:, :, first:last])

    decode(39, 40, slice(40), causal="lower_right")
    decode(20, 25, slice(12, 25), causal="lower_right", k_offset=12)  # a cache that keeps only the window
    decode(20, 25, slice(40), causal=True, q_offset=20)  # a cache of fixed size
    angles = rope_angles(40, 8, 10000.0, place).float()
    decode(20, 25, slice(12, 25), causal="lower_right", k_offset=12, rope_cos=angles.cos(), rope_sin=angles.sin())


def test_masks_biases_windows_and_groups_mean_what_they_do_in_torch():
    q, (k, v) = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 2, 7, 8)
    mask, bias, all_pairs = torch.rand(2, 1, 5, 7) < 0.7, torch.randn(4, 5, 7), torch.ones(5, 7, dtype=torch.bool)
    for options, attn_mask in (
        ({"mask": mask}, mask),
        ({"mask": mask.expand(2, 4, 5, 7), "bias": bias}, bias.masked_fill(~mask, -torch.inf)),
        ({"mask": mask[:, 0, 0], "bias": bias[0]}, bias[0].masked_fill(~mask[:, :, :1], -torch.inf)),
        ({"causal": "lower_right"}, causal_lower_right(5, 7)),
        ({"causal": "upper_left", "window": 2}, all_pairs.tril().triu(-1)),
        ({"window": 3}, all_pairs.tril(2).triu(-2)),
    ):
        expected = scaled_dot_product_attention(q, k, v, attn_mask, enable_gqa=True)
        for function in (ops.beta_attention, reference.beta_attention):
            assert_close(function(q, k, v, beta=0, rope=False, **options), expected)


def test_halves_are_interleaved_pairs_in_another_order():
    q, k, v = torch.randn(3, 1, 2, 6, 8)
    interleaved = (x.unflatten(-1, (2, 4)).mT.flatten(-2) for x in (q, k))
    assert_close(reference.beta_attention(q, k, v, rope="half"), reference.beta_attention(*interleaved, v))


def test_sinks_are_logarithms_of_beta_and_safe_in_float16(device):
    q, k, v = torch.randn(3, 1, 2, 6, 8, device=device)
    sinks = torch.tensor([-2.0, 13.0], device=device)
    expected = reference.beta_attention(4 * q, k, v, beta=sinks.exp())
    module = nn.BetaAttention(8, 2, beta=1e6, learn_beta=True).to(device, torch.float16)
    for backend in ("reference", "fused"):
        with use_backend(backend):
            out = ops.beta_attention(4 * q.half(), k.half(), v.half(), sinks=sinks.half())
            assert module(q[0].half()).isfinite().all()
        assert_close(out.float(), expected, rtol=0, atol=0.01)


@pytest.mark.parametrize("backend", BACKENDS)
def test_dropout_follows_torchs_seed_and_keeps_the_mean(place):
    zeros, identity = torch.zeros(1, 2, 32, 32, device=place), torch.eye(32, device=place).expand(1, 2, 32, 32)

    def weights():
        return 32 * ops.beta_attention(zeros, zeros, identity, beta=0, dropout_p=0.2)

    torch.manual_seed(3)
    first, second = weights(), weights()
    torch.manual_seed(3)
    assert torch.equal(weights(), first)
    assert not torch.equal(second, first)
    assert_close(first.unique(), torch.tensor([0.0, 1.25], device=place))
    assert abs(first.mean() - 1) < 0.05


def test_the_flags_of_dropout_are_independent():
    flags = dropout.kept_by(torch.tensor([1, 2], dtype=torch.int32), (400, 400), 0.3).float()
    assert abs(flags.mean() - 0.7) < 0.005
    for lines in (flags, flags.T):  # each correlation has a deviation of 0.05
        assert (lines.corrcoef() - torch.eye(400)).abs().max() < 0.28


def test_the_module_drops_weights_only_in_training():
    module, x, bias = (
        nn.BetaAttention(8, 2, rope="half", window=2, dropout=0.5),
        torch.randn(2, 5, 8),
        torch.randn(5, 5),
    )
    expected = reference.beta_attention_packed(module.project(x), rope="half", window=2, bias=bias)
    assert not torch.allclose(module(x, attn_bias=bias), module.out_proj(expected.flatten(2)))
    assert_close(module.eval()(x, attn_bias=bias), module.out_proj(expected.flatten(2)))


def test_halves_around_cudnn(device):
    case = Case("beta_attention_packed", "", lambda: {"qkv": torch.randn(1, 37, 3, 2, 12), "rope": "half"})
    with standing_in_for_cudnn():
        verdict = check(case, torch.float16, device)
    assert verdict.passed, verdict.worst


def test_decoding_compiles_once_for_all_lengths():
    torch.compiler.reset()
    compiled = torch.compile(ops.beta_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    options = {"causal": "lower_right", "window": 6, "sinks": torch.randn(4), "rope": "half"}
    for length, stance in ((11, "default"), (12, "fail_on_recompile"), (37, "fail_on_recompile")):
        q, k, v = torch.randn(3, 4, 1, 8), torch.randn(3, 2, length, 8), torch.randn(3, 2, length, 8)
        with torch.compiler.set_stance(stance):
            assert_close(compiled(q, k, v, k_offset=length, **options), reference.beta_attention(q, k, v, **options))


TABLE = torch.ones(5, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rope": "halves"}, "rope must be one of"),
        ({"rope": TABLE}, "rope must be one of"),
        ({"causal": "bottom_right"}, "causal must be one of"),
        ({"window": 0}, "window must be from 1"),
        ({"window": (2, 0)}, "window must be a whole number"),
        ({"window": True}, "window must be a whole number"),
        ({"q_offset": -1}, "q_offset must be from 0"),
        ({"k_offset": 1.0}, "k_offset must be a whole number"),
        ({"causal": "lower_right", "q_offset": 7}, "makes it 2"),
        ({"beta": None}, "beta must be a number"),
        ({"rope_base": "1e4"}, "rope_base must be a number"),
        ({"dropout_p": 1.5}, "dropout_p must be from 0 to 1"),
        ({"dropout_p": True}, "dropout_p must be a number"),
        ({"sinks": torch.ones(3)}, r"sinks must have shape \[2\]"),
        ({"sinks": torch.ones(2), "beta": 2.0}, "only one of them"),
        ({"mask": torch.ones(3, 5, dtype=torch.bool)}, r"mask must have shape \[1, 5\]"),
        ({"mask": torch.ones(1, 3, 5)}, "mask must have dtype torch.bool"),
        ({"bias": torch.ones(3, 3, 5)}, r"broadcast to \[1, 2, 3, 5\]"),
        ({"bias": torch.ones(3, 5, dtype=torch.bool)}, "bias must have dtype"),
        ({"rope_cos": TABLE}, "rope_sin must be a tensor"),
        ({"rope_cos": torch.ones(5, 4), "rope_sin": torch.ones(5, 4)}, r"rope_cos must have shape \[P, 2\]"),
        ({"rope_cos": TABLE, "rope_sin": TABLE, "k_offset": 1}, "rows for 6 positions"),
        ({"rope_cos": TABLE, "rope_sin": TABLE, "rope": False}, "need rope"),
        ({"rope_cos": TABLE, "rope_sin": TABLE.clone().requires_grad_()}, "get no gradient"),
        ({"k": torch.ones(1, 3, 5, 4)}, "number of heads that divides"),
    ],
)
def test_every_argument_is_checked(options, message):
    q, k = torch.ones(1, 2, 3, 4), torch.ones(1, 2, 5, 4)
    with pytest.raises((TypeError, ValueError), match=message):
        ops.beta_attention(**{"q": q, "k": k, "v": k} | options)
