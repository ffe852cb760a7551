import math

import pytest
import torch
from torch.testing import assert_close

from fastfusion import ops, use_backend

each_backend = pytest.mark.parametrize("backend", ["reference", "fused"])


@each_backend
def test_by_hand(backend, device):
    similarity = torch.tensor([[0.5, 0.0, 0.1], [-1.0, math.nan, 1.0]], device=device, requires_grad=True)
    with use_backend(backend):
        loss = ops.contrastive_loss(similarity, similarity.isfinite())
    at_knee = -math.log(0.1)
    assert loss.item() == pytest.approx((math.log(2) + (at_knee + 1) + at_knee + (at_knee + 11)) / 2)
    (gradient,) = torch.autograd.grad(loss, similarity)
    assert_close(gradient.cpu(), torch.tensor([[-2.0, -10, -10], [-10, 0, -1]]) / 2)


@each_backend
@pytest.mark.parametrize("shape", [(0, 2), (3, 0)])
def test_no_pairs_cost_nothing(backend, shape, device, poisoned):
    with use_backend(backend):
        assert ops.contrastive_loss(torch.zeros(shape, device=device)).item() == 0


@each_backend
def test_nan_in_a_valid_pair_shows(backend, device):
    with use_backend(backend):
        assert ops.contrastive_loss(torch.tensor([[0.5, math.nan]], device=device)).isnan()
