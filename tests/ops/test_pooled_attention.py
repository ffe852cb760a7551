import cmath
import math

import pytest
import torch

from fastfusion import ops, reference, use_backend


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
