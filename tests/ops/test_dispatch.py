"""The table of operators: what it lists, which form a call takes, and the checks that they share."""

import math
from functools import partial

import pytest
import torch

from fastfusion import nn, ops
from fastfusion.ops._dispatch import OPERATORS, Fusion, forced


def test_the_table_lists_every_public_operator():
    assert {name for name, operator in OPERATORS.items() if not isinstance(operator, Fusion)} == set(ops.__all__)


@pytest.mark.parametrize("backend", [*OPERATORS["csa"].backends, "reference"])
def test_a_forced_form_is_the_one_that_runs(backend, device, monkeypatch):
    device, called = "cpu" if backend == "cpu" else device, []
    for form in ("fused", "cpu", "reference"):
        monkeypatch.setitem(vars(OPERATORS["csa"]), form, lambda *_, form=form, **__: called.append(form))
    with forced(backend) as ran:
        nn.CSA(4, 2).to(device)(torch.randn(1, 4, 2, 2, device=device))
    assert (called, ran) == ([backend], [("csa", backend)])


def test_a_cpu_compiles_its_own_forms_in_one_graph():
    torch.compiler.reset()
    module, x = nn.MAA(8, 8, 5, heads=1, groups=2), torch.randn(2, 8, 2, 5)
    with forced("cpu") as ran:
        y = torch.compile(module, fullgraph=True, backend="aot_eager")(x)
    assert {name for name, backend in ran if backend == "cpu"} == {"pooled_attention_packed", "csa", "batch_norm_act"}
    torch.testing.assert_close(y, module(x))


Q = torch.zeros(1, 2, 2, 1, 2)
ROTARY = [
    partial(ops.beta_attention, Q[0], Q[0], Q[0]),
    partial(ops.beta_attention_packed, torch.zeros(1, 2, 3, 1, 2)),
    partial(ops.attention_map, Q, Q),
    partial(ops.pooled_attention, Q, Q, Q[..., 0]),
    partial(ops.pooled_attention_packed, torch.stack([Q, Q], 3), Q[..., 0]),
]
PLAIN = [
    partial(ops.axis_attention, Q, Q, Q, "time"),
    partial(ops.axis_attention_packed, torch.stack([Q] * 3, 3), "time"),
]


@pytest.mark.parametrize("value", [0.0, -1.0, math.inf, math.nan, torch.tensor(1.0)], ids=str)
def test_every_attention_has_one_rule_for_scale_and_rope_base(value):
    for name, calls in (("scale", ROTARY + PLAIN), ("rope_base", ROTARY)):
        for call in calls:
            call(**{name: 2})
            with pytest.raises(TypeError if isinstance(value, torch.Tensor) else ValueError, match=name):
                call(**{name: value})
