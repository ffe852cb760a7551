import pytest
import torch

from fastfusion import ops, use_backend


@pytest.mark.parametrize("backend", ["reference", "fused"])
def test_an_eighth_of_the_channels_looks_ahead_and_another_behind(backend, device):
    steps = torch.arange(1.0, 4.0, device=device)[None, :, None, None, None].expand(1, 3, 17, 1, 1)
    with use_backend(backend):
        shifted = ops.temporal_shift(steps)[0, :, :, 0, 0].T
    assert shifted.tolist() == [[2, 3, 0]] * 2 + [[0, 1, 2]] * 2 + [[1, 2, 3]] * 13


def test_channels_last_frames_stay_channels_last_and_may_be_changed_in_place(device):
    frames = torch.randn(6, 16, 3, 5, device=device).contiguous(memory_format=torch.channels_last)
    with use_backend("fused"):
        shifted = ops.temporal_shift(frames.requires_grad_().unflatten(0, (2, 3))).relu_()
    assert shifted.flatten(0, 1).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("divisor", [1, 0, 2.5])
def test_refuses_a_divisor_that_leaves_no_room_for_both_shifts(divisor):
    with pytest.raises(ValueError, match="divisor"):
        ops.temporal_shift(torch.zeros(1, 2, 8, 1, 1), divisor=divisor)
