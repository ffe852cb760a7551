import math

import pytest
import torch
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

from fastfusion import ops, reference, use_backend

each_backend = pytest.mark.parametrize("backend", ["reference", "fused"])


def test_the_reference_is_the_formula():
    x = torch.randn(2, 4, 3, 5, dtype=torch.float64)
    cos = cosine_similarity(x[:, :1], x[:, 1:], dim=-1)
    assert_close(reference.align_modalities(x), (x[:, 0] + (cos.sigmoid()[..., None] * x[:, 1:]).sum(1), cos.mean(-1)))


@each_backend
def test_absent_tokens_by_hand(backend, device):
    """Step 0 lacks modality 2, step 1 the main modality, and step 2 everything."""
    gone = [math.nan] * 2
    x = torch.tensor([[[[2, 0], gone, gone], [[3, 4], [0, 1], gone], [gone, [0, -5], gone]]], device=device)
    with use_backend(backend):
        fused, similarity = ops.align_modalities(x, mask=x[..., 0].isfinite())
    agree, oppose = 1 / (1 + math.exp(-0.6)), 1 / (1 + math.e)
    assert_close(fused.cpu(), torch.tensor([[[2 + 3 * agree, 4 * agree], [0, 1 - 5 * oppose], [0, 0]]]))
    assert_close(similarity.cpu(), torch.tensor([[0.6, 0.0]]))


@pytest.mark.parametrize("used", [0, 1])
def test_only_one_output_is_used(used, device, poisoned):
    x = torch.randn(2, 3, 4, 8, device=device, requires_grad=True)
    with use_backend("fused"):
        outputs = [module.align_modalities(x)[used] for module in (ops, reference)]
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in outputs))


@pytest.mark.parametrize("shape", [(1, 0, 2, 4), (1, 2, 0, 4), (1, 2, 2, 0)])
def test_an_empty_grid_is_refused(shape):
    with pytest.raises(ValueError, match="x must have at least one"):
        ops.align_modalities(torch.zeros(shape))


def test_fused_refuses_channels_past_its_limit(device):
    with use_backend("fused"), pytest.raises(RuntimeError, match="up to 16384 channels"):
        ops.align_modalities(torch.zeros(1, 2, 1, 16385, device=device))
