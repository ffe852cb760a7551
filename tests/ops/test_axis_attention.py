from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from fastfusion import ops, reference, use_backend
from fastfusion.verify import Case, check

each_axis = pytest.mark.parametrize("axis", ["time", "modality"])


@each_axis
def test_the_reference_is_sdpa_on_each_line_of_present_tokens(axis):
    qkv, mask = torch.randn(2, 3, 4, 3, 2, 5, dtype=torch.float64), torch.rand(2, 3, 4) < 0.6
    expected = torch.zeros(2, 3, 4, 2, 5, dtype=torch.float64)
    for sample, index in product(range(2), range(3 if axis == "time" else 4)):
        line = (sample, index) if axis == "time" else (sample, slice(None), index)
        q, k, v = qkv[line][mask[line]].permute(1, 2, 0, 3)
        expected[line][mask[line]] = scaled_dot_product_attention(q, k, v).transpose(0, 1)
    assert_close(reference.axis_attention_packed(qkv, axis, mask=mask), expected)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    grid=st.tuples(st.integers(1, 2), st.integers(1, 6), st.integers(1, 18), st.integers(1, 3)),
    head_size=st.integers(1, 20),
    axis=st.sampled_from(["time", "modality"]),
    masked=st.booleans(),
)
def test_random_grids(grid, head_size, axis, masked, device):
    def arguments():
        mask = torch.rand(grid[:3]) < 0.6 if masked else None
        return {"qkv": torch.randn(*grid[:3], 3, grid[3], head_size), "axis": axis, "mask": mask}

    verdict = check(Case("axis_attention_packed", "", arguments), torch.float32, device)
    assert verdict.passed, verdict.worst


@each_axis
def test_a_mask_expanded_over_time_and_nan_in_absent_gradients(axis, device):
    qkv = torch.randn(2, 3, 4, 3, 2, 8, device=device, requires_grad=True)
    mask = torch.tensor([[True, False, True], [False, True, True]], device=device)[..., None].expand(2, 3, 4)
    incoming = torch.randn(2, 3, 4, 2, 8, device=device).masked_fill(~mask[..., None, None], torch.nan)
    with use_backend("fused"):
        outputs = [module.axis_attention_packed(qkv, axis, mask=mask) for module in (ops, reference)]
    result, expected = ((out, *torch.autograd.grad(out, qkv, incoming)) for out in outputs)
    assert_close(result, expected)
    assert all(not x[~mask].any() for x in result)


@pytest.mark.filterwarnings("ignore:.*(invalid value|All-NaN)")
@each_axis
def test_a_broken_sample_spoils_no_other(axis, device):
    qkv = torch.randn(3, 3, 2, 3, 1, 8, device=device)
    qkv[1] = torch.nan
    with use_backend("fused"):
        out = ops.axis_attention_packed(qkv.requires_grad_(), axis)
    assert_close(out[::2], reference.axis_attention_packed(qkv[::2], axis))
    assert torch.autograd.grad(out.sum(), qkv)[0][::2].isfinite().all()


def test_an_unknown_axis():
    with pytest.raises(ValueError, match="axis must be one of time, modality"):
        ops.axis_attention_packed(torch.randn(1, 2, 2, 3, 1, 4), "space")
