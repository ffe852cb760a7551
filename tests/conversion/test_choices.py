"""What `convert` takes, what it leaves, and what it says about both."""

import copy

import pytest
import timm
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fastfusion
from fastfusion.bench.peers.ema import EMA
from fastfusion.ops._dispatch import forced


class Renamed(nn.Module):
    """Other names, no helper layers, and numbers such as YOLO puts on its modules."""

    def __init__(self, channels, factor):
        super().__init__()
        self.i, self.np, self.g = 3, 100_000, factor
        c = channels // factor
        self.norm, self.wide, self.point = nn.GroupNorm(c, c, eps=1e-2), nn.Conv2d(c, c, 3, 1, 1), nn.Conv2d(c, c, 1)

    def forward(self, features):
        g = features.reshape(len(features) * self.g, -1, *features.shape[2:])
        a = self.norm(g * self.point(g.mean(3, True)).sigmoid() * self.point(g.mean(2, True)).sigmoid())
        b = self.wide(g)
        logit = a.mean((2, 3), True).softmax(1) * b + b.mean((2, 3), True).softmax(1) * a
        return (g * logit.sum(1, True).sigmoid()).reshape(features.shape)


class Residual(EMA):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize("kind", [EMA, Renamed, Residual])
@pytest.mark.parametrize("size", [(8, 2), (32, 32), (6, 1)])
def test_ema_is_known_by_its_structure(kind, size):
    original, x = kind(*size), torch.randn(2, size[0], 4, 3)
    converted = copy.deepcopy(original)
    assert list(fastfusion.convert(converted).changed) == [""]
    with forced("cpu") as ran:
        assert_close(converted(x), original(x), rtol=1e-4, atol=1e-5)
    assert ran == [("csa", "cpu")]
    with pytest.raises(RuntimeError):  # the operator alone would take it for more groups
        converted(x.repeat(1, 2, 1, 1))


class WarmingUp(EMA):
    def forward(self, x):
        return super().forward(x) + self.share * x


@pytest.mark.parametrize("share", [0.5, torch.tensor([0.0, 0.5, 1.0])])
def test_ema_follows_an_attribute_that_changes_later(share):
    original, x = changed(WarmingUp(8, 2), share=0.0), torch.randn(2, 8, 4, 3)
    fastfusion.convert(converted := copy.deepcopy(original))
    with forced("cpu") as ran:
        converted(x)
        original.share = converted.share = share
        assert_close(converted(x), original(x))
    assert ran == [("csa", "cpu")]


def test_timms_unfused_branch_keeps_its_masks():
    module, x, mask = changed(timm.layers.Attention(8, 2), fused_attn=False), torch.randn(2, 3, 8), torch.randn(3)
    expected = module(x, mask.half())
    assert fastfusion.convert(module).changed
    with forced("cpu"):
        assert_close(module(x, mask.half()), expected)


class UniformShares(EMA):
    """Right while the norm's bias is zero, as it is in a fresh module."""

    def shares(self, z):
        means = self.agp(z).flatten(1).unsqueeze(1)
        return self.softmax(means * (z.grad_fn is None or "Convolution" in z.grad_fn.name()))


class Detached(EMA):
    def shares(self, z):
        return super().shares(z).detach()


class Noisy(EMA):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.1, self.training)


class Recording(EMA):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


class Masked(EMA):
    def forward(self, x, mask=None):
        return super().forward(x)


class Failing(EMA):
    def forward(self, x):
        raise ValueError("needs a\nGPU")


class Louder(nn.MultiheadAttention):
    def forward(self, *arguments):
        return 2 * super().forward(*arguments)[0]


def changed(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def pruned(module):
    prune.identity(module.conv1x1, "weight")
    return module


LEFT = {
    "other outputs than ops.csa": [
        lambda: UniformShares(8, 2),
        lambda: Noisy(8, 2).eval(),
        lambda: changed(EMA(8, 2), softmax=nn.Sigmoid()),
    ],
    "other gradients than ops.csa": [lambda: Detached(8, 2)],
    "sets its attribute last": [lambda: Recording(8, 2)],
    "more than the feature map": [lambda: Masked(8, 2)],
    "could not be checked: ValueError: needs a GPU": [lambda: Failing(8, 2)],
    "has gate,": [lambda: changed(EMA(8, 2), gate=nn.Parameter(torch.zeros(1)))],
    "has share,": [lambda: changed(WarmingUp(8, 2), share=torch.zeros(1))],
    "has maps,": [lambda: changed(EMA(8, 2), maps=[])],
    "has drop,": [lambda: changed(EMA(8, 2), drop=nn.Dropout(0.0))],
    "other settings": [lambda: changed(EMA(8, 2), gn=nn.GroupNorm(1, 4))],
    "pruned": [lambda: pruned(EMA(8, 2))],
    "overrides the forward": [lambda: Louder(8, 2)],
    "a forward of its own": [lambda: changed(nn.MultiheadAttention(8, 2), forward=print)],
    "add_zero_attn": [lambda: nn.MultiheadAttention(8, 2, add_zero_attn=True)],
    "would never reach": [lambda: changed(timm.layers.Attention(8, 2), attn_drop=nn.AlphaDropout(0.0))],
    "of no kind": [lambda: timm.layers.AttentionPoolLatent(8, num_heads=2)],
}


@pytest.mark.parametrize(("reason", "make"), [(reason, make) for reason, makes in LEFT.items() for make in makes])
def test_what_is_left_and_why(reason, make):
    kind = type(module := make())
    report = fastfusion.convert(nn.Sequential(module))
    assert (report.changed, type(module)) == ({}, kind)
    assert reason in report.left["0"]


def test_a_variant_does_not_pass_while_a_mode_keeps_the_kernels_out():
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            return function(*arguments, **options or {})

    with Passing():
        assert not fastfusion.convert(Detached(8, 2)).changed


def test_a_patched_library_fails_the_check(monkeypatch):
    forward = timm.layers.Attention.forward

    def never_causal(self, x, attn_mask=None, is_causal=False):
        return forward(self, x, attn_mask, False)

    monkeypatch.setattr(timm.layers.Attention, "forward", never_causal)
    module = type("Attention", (timm.layers.Attention,), {})(8, 2)
    assert "other outputs" in fastfusion.convert(module).left[""]


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.MultiheadAttention(8, 2)


def test_the_report_joins_what_is_alike_and_names_no_wrapper():
    shared = SelfAttention()
    model = nn.Sequential(shared, shared, *(nn.MultiheadAttention(8, 2) for _ in range(4)), Louder(8, 2), nn.ReLU())
    assert str(fastfusion.convert(model)).splitlines() == [
        "Changed 5 and left 1 attention modules.",
        "  changed 0.inner, 2, 3 and 2 more: MultiheadAttention now runs ops.scaled_dot_product_attention",
        "  left 6: Louder overrides the forward of MultiheadAttention",
    ]
    assert type(shared.inner) is fastfusion.nn.MultiheadAttention


def test_the_report_names_no_wrapper_of_an_unknown_module():
    wrapper = changed(SelfAttention(), inner=timm.layers.AttentionPoolLatent(8, num_heads=2))
    assert list(fastfusion.convert(wrapper).left) == ["inner"]


class Named(nn.MultiheadAttention):
    def name(self):
        return "mine"


def test_a_subclass_keeps_its_methods():
    fastfusion.convert(module := Named(8, 2))
    module = copy.deepcopy(module)
    assert isinstance(module, fastfusion.nn.MultiheadAttention)
    assert module.name() == "mine"
    fastfusion.revert(module)
    assert type(module) is Named


@pytest.mark.parametrize("function", [fastfusion.convert, fastfusion.revert])
def test_only_a_module_is_taken(function):
    with pytest.raises(TypeError, match="not OrderedDict"):
        function(nn.Linear(1, 1).state_dict())
