"""Replays need a GPU. Without one, a stand-in for the compiled kernel shows what it would be given."""

from unittest import mock

import pytest
import torch

from fastfusion import ops
from fastfusion.kernels import replay
from fastfusion.kernels.launch import Launch, launches


def recorded(arguments, result, *launched):
    binary = mock.MagicMock()
    return replay.Replay(Launch("kernel", binary, (7,), launched), arguments, result), binary


def test_a_replay_keeps_offsets_and_constants_but_takes_new_tensors():
    x, y, other = torch.zeros(2, 6), torch.zeros(3, 2).T, torch.zeros(2, 6)
    again, binary = recorded((x, 0.5), [y], y, (x[1], 6, None), 16)
    (fresh,) = again([other.data_ptr()], 3)
    assert (fresh.shape, fresh.stride()) == (y.shape, y.stride())
    assert fresh.data_ptr() != y.data_ptr()
    binary.__getitem__.assert_called_once_with((7, 1, 1))
    binary[0].assert_called_once_with(fresh.data_ptr(), (other[1].data_ptr(), 6, None), 16, stream=3)


def test_a_launch_that_is_not_the_whole_story_is_refused():
    x, y = torch.zeros(4), torch.zeros(4)
    for arguments, result, launched in (
        ((x,), y, (x.clone(), y)),  # a copy came first
        ((x,), y.sum(), (x,)),  # a sum came after
        ((x, x[:2]), y, (x, y)),  # the next call's arguments may not overlap
    ):
        with pytest.raises(LookupError):
            recorded(arguments, result, *launched)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("operator", "shape"),
    [
        (ops.beta_attention_packed, (5, 6, 3, 2, 16)),
        (lambda x: ops.axis_attention_packed(x, "time"), (5, 3, 2, 3, 2, 16)),
        (lambda x: ops.align_modalities(x)[0], (5, 3, 4, 16)),
        (ops.contrastive_loss, (5, 2)),
    ],
)
def test_replays_give_the_first_call_s_bits_on_other_memory(operator, shape):
    def step(x):
        out = operator(x)
        return out, *torch.autograd.grad(out, x, out.detach() + 1)

    x = torch.randn(shape, device="cuda", requires_grad=True)
    expected, copy, before = step(x), x.detach().clone().requires_grad_(), launches.total()
    x.detach().fill_(torch.nan)
    with mock.patch.object(replay.Replay, "__call__", autospec=True, side_effect=replay.Replay.__call__) as spy:
        torch.testing.assert_close(step(copy), expected, rtol=0, atol=0)
    assert spy.call_count == 2
    assert launches.total() == before + 2
