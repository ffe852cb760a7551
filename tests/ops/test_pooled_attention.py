import cmath
import math

import pytest
import torch

from fastfusion import ops, reference, use_backend
from fastfusion.ops._dispatch import forced
from fastfusion.verify.calls import differentiate, draw_arguments
from fastfusion.verify.cases.pooled_attention import CASES
from fastfusion.verify.rule import assess


def test_the_reference_is_the_formula():
    segments, tokens, heads, size, beta = 2, 3, 2, 4, 1.5
    q, k = torch.randn(2, 1, segments, tokens, heads, size, dtype=torch.float64)
    x = torch.randn(1, segments, tokens, 5, dtype=torch.float64)
    alpha, prior = torch.randn(heads).double(), torch.randn(heads, tokens, tokens).double()

    def turned(t, s, m, h):
        pairs = t[0, s, m, h].view(-1, 2).tolist()
        return [complex(*pair) * cmath.exp(1j * m * 10000 ** (-2 * i / size)) for i, pair in enumerate(pairs)]

    def score(h, u, w):
        pairs = (pair for s in range(segments) for pair in zip(turned(q, s, u, h), turned(k, s, w, h), strict=True))
        return sum((a * b.conjugate()).real for a, b in pairs) / (segments * size**0.5)

    y = reference.pooled_attention(q, k, x, alpha=alpha, prior=prior, beta=beta)
    for h in range(heads):
        for u in range(tokens):
            weights = torch.tensor([math.exp(score(h, u, w)) for w in range(tokens)], dtype=torch.float64)
            torch.testing.assert_close(
                y[0, :, u, h], (alpha[h] * weights / (weights.sum() + beta) + prior[h, u]) @ x[0]
            )


def test_the_map_and_its_application_compose(device):
    q, k = torch.randn(2, 2, 2, 19, 2, 8, device=device, requires_grad=True)
    x = torch.randn(2, 2, 19, 6, device=device, requires_grad=True)
    with use_backend("fused"):
        results = ops.apply_map(ops.attention_map(q, k), x), ops.pooled_attention(q, k, x)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (q, k, x)) for y in results))


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_autocast_casts_like_a_matrix_product(backend, device):
    qk, x = torch.randn(1, 2, 5, 2, 1, 4, device=device), torch.randn(1, 2, 5, 3, device=device)
    with use_backend(backend), torch.autocast(device.type, torch.float16):
        y = ops.pooled_attention_packed(qk, x, alpha=torch.ones(1, device=device))
    assert y.dtype == torch.float16


@pytest.mark.parametrize("options", [{"beta": -1.0}, {"beta": math.nan}, {"activation": "gelu"}, {"rope_base": 0.0}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ops.attention_map(*torch.randn(2, 1, 1, 2, 1, 4), **options)


def test_rope_needs_an_even_head_size():
    with pytest.raises(ValueError, match="even head size"):
        ops.attention_map(*torch.randn(2, 1, 1, 2, 1, 3))


def test_a_single_token_may_start_at_an_odd_offset():
    qk, x = torch.randn(17)[1:].view(1, 1, 1, 2, 2, 4), torch.randn(1, 1, 1, 3)
    torch.testing.assert_close(ops.pooled_attention_packed(qk, x), reference.pooled_attention_packed(qk, x))


def lean(case, arguments):
    with forced("cpu") as ran:
        result = getattr(ops, case.operator)(**arguments)
    assert ran == [(case.operator, "reference" if case.operator == "apply_map" else "cpu")]
    return result


@pytest.mark.parametrize("case", [case for case in CASES if not case.gpu_only], ids=lambda case: case.name)
def test_the_lean_form_is_exact(case):
    first, second = (draw_arguments(case, torch.float32, "cpu", torch.float64) for _ in range(2))
    literal = differentiate(getattr(reference, case.operator)(**second), second)
    torch.testing.assert_close(differentiate(lean(case, first), first), literal, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_lean_form_keeps_the_tolerance_rule_at_maformers_shape(dtype):
    (case,) = (case for case in CASES if case.label == "MAFormer, width 64")
    arguments = draw_arguments(case, dtype, "cpu")
    assert [error for error in assess(case, dtype, lean(case, arguments), arguments) if not error.passed] == []
