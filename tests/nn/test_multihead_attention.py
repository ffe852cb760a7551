"""`MultiheadAttention` beside torch's, in every way that torch's can be built and called."""

import inspect
import itertools
import pickle
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from fastfusion import nn
from fastfusion.ops._dispatch import forced

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested|mismatched|torch.jit)")
BATCH, HEADS, WIDTH = 3, 2, 8


def pair(**options):
    theirs, ours = (kind(WIDTH, HEADS, **options) for kind in (torch.nn.MultiheadAttention, nn.MultiheadAttention))
    for weight in theirs.parameters():
        weight.data.normal_(0, 0.4)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def tokens(module, length, width, batched=True):
    shape = (length,) if not batched else (BATCH, length) if module.batch_first else (length, BATCH)
    return torch.randn(*shape, width, requires_grad=True)


def masks(queries, keys, batch):
    def blocked(*shape):
        return (torch.rand(*shape, keys) < 0.4) & (torch.arange(keys) > 0)

    per_head, causal = (batch[0] if batch else 1) * HEADS, torch.ones(queries, keys).triu(1).bool()
    paddings = [None, blocked(*batch), torch.randn(*batch, keys)]
    pairwise = [
        None,
        blocked(queries),
        blocked(per_head, queries),
        torch.randn(per_head, queries, keys, requires_grad=True),
    ]
    for padding in paddings:
        yield from ({"key_padding_mask": padding, "attn_mask": mask} for mask in pairwise)
        yield {"key_padding_mask": padding, "attn_mask": causal, "is_causal": True}


def outcome(module, arguments, options):
    y, weights = module(*arguments, **options)
    given = [x for x in (*arguments, *options.values()) if isinstance(x, torch.Tensor) and x.requires_grad]
    return y, weights, torch.autograd.grad(y.sin().sum(), [*given, *module.parameters()])


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"batch_first": True}, {"bias": False}, {"kdim": 3, "vdim": 5, "batch_first": True}],
    ids=str,
)
def test_every_mask_within_and_across_sequences(options, batched):
    ours, theirs = pair(**options)
    query, key, value = (tokens(ours, *size, batched) for size in ((4, WIDTH), (5, ours.kdim), (5, ours.vdim)))
    calls = [(query, key, value)] + [(query, key, key), (query, query, query)] * ours._qkv_same_embed_dim
    for arguments in calls:
        for given in masks(4, 4 if arguments[1] is query else 5, (BATCH,) * batched):
            given["need_weights"] = False
            with forced("cpu") as ran:
                on_kernels = outcome(ours, arguments, given)
            assert [backend for _, backend in ran] == ["cpu"]
            results = on_kernels, outcome(ours, arguments, given)
            assert_close(results, (outcome(theirs, arguments, given),) * 2, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"add_bias_kv": True}, {"add_zero_attn": True}], ids=str)
def test_weights_and_extra_keys(options):
    ours, theirs = pair(**options)
    arguments = (tokens(ours, 4, WIDTH),) * 3
    for need_weights, average in itertools.product([True, False], repeat=2):
        given = {"need_weights": need_weights, "average_attn_weights": average}
        assert_close(outcome(ours, arguments, given), outcome(theirs, arguments, given), rtol=1e-4, atol=1e-4)


def test_on_the_triton_kernels(device):
    ours, theirs = (module.to(device) for module in pair(batch_first=True))
    arguments = (tokens(ours, 4, WIDTH).to(device),) * 3
    given = {"need_weights": False, "key_padding_mask": torch.eye(BATCH, 4, device=device).bool()}
    with forced("fused") as ran:
        assert_close(outcome(ours, arguments, given), outcome(theirs, arguments, given), rtol=1e-3, atol=1e-4)
    assert ran == [("scaled_dot_product_attention_packed", "fused")]


X = torch.zeros(4, BATCH, WIDTH)


@pytest.mark.parametrize(
    "spoiled",
    [
        {"is_causal": True},
        {"attn_mask": torch.zeros(1, 4)},
        {"attn_mask": torch.zeros(HEADS, 4, 4)},
        {"attn_mask": torch.zeros(BATCH, HEADS, 4, 4)},
        {"attn_mask": torch.zeros(4, 4, dtype=torch.uint8)},
        {"key_padding_mask": torch.zeros(1, 4)},
        {"key_padding_mask": torch.zeros(4)},
        {"query": X[..., :4]},
        {"query": X[None]},
        {"key": X[:, :1], "value": X[:, :1]},
        {"value": X[:3]},
    ],
    ids=lambda spoiled: next(iter(spoiled)),
)
def test_a_bad_call_gets_torchs_error(spoiled):
    errors = []
    for module in pair():
        with pytest.raises((AssertionError, RuntimeError)) as error:
            module(**{"query": X, "key": X, "value": X, "need_weights": False} | spoiled)
        errors.append(repr(error.value))
    assert errors[0] == errors[1]


def test_dropout_acts_only_in_training():
    ours, theirs = pair(dropout=0.5)
    x = tokens(ours, 4, WIDTH)
    assert not torch.equal(*(ours(x, x, x, need_weights=False)[0] for _ in range(2)))
    assert_close(*(module.eval()(x, x, x, need_weights=False)[0] for module in (ours, theirs)))


def test_the_constructor_and_its_random_weights():
    assert inspect.signature(nn.MultiheadAttention) == inspect.signature(torch.nn.MultiheadAttention)
    states = []
    for kind in (nn.MultiheadAttention, torch.nn.MultiheadAttention):
        torch.manual_seed(0)
        states.append(pickle.loads(pickle.dumps(kind(8, 2, 0.1, True, True, dtype=torch.float64))).state_dict())
    assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
def test_inside_an_encoder_with_its_fast_path_and_nested_tensors(gradients, hooked):
    encoders = []
    for attention in pair(batch_first=True):
        torch.manual_seed(1)
        layer = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, 16, batch_first=True)
        layer.self_attn = attention
        encoders.append(torch.nn.TransformerEncoder(layer, 2).eval())
        if hooked:  # the layer then hands its nested tensor to the attention
            encoders[-1].layers[0].linear1.register_forward_hook(lambda *_: None)
    x, padding = torch.randn(BATCH, 4, WIDTH), torch.arange(4) > torch.arange(BATCH)[:, None]
    with torch.set_grad_enabled(gradients):
        for given in ({}, {"src_key_padding_mask": padding}, {"mask": torch.ones(4, 4).triu(1).bool()}):
            assert_close(*(encoder(x, **given) for encoder in encoders))


class Caller(torch.nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0]


@pytest.mark.parametrize(
    "tool",
    [
        torch.jit.script,
        torch.fx.symbolic_trace,
        lambda caller: torch.func.vmap(caller, in_dims=1, out_dims=1),
        torch.autocast("cpu", torch.bfloat16),
        lambda caller: lambda x: caller.double()(x.double()),
        lambda caller: lambda x: caller(x[:, :0]),
    ],
    ids=["script", "fx", "vmap", "autocast", "float64", "empty batch"],
)
def test_tools(tool):
    x = torch.randn(4, BATCH, WIDTH)
    y, expected = (tool(Caller(module))(x) for module in pair())
    assert_close(y, expected, **({"rtol": 0.02, "atol": 0.03} if y.dtype == torch.bfloat16 else {}))


@pytest.mark.parametrize("mask", [None, torch.ones(3, 3, dtype=torch.bool).triu(1)])
def test_small_inference_keeps_torchs_native_path(mask):
    module, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 3, 8)
    with torch.no_grad(), mock.patch("torch._native_multi_head_attention", return_value=(x, None)):
        assert module(x, x, x, need_weights=False, attn_mask=mask)[0] is x
