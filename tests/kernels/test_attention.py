"""What the attention launchers ask of the compiler and of the allocator. No kernel runs here."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastfusion.kernels.attention import launchers, settings, streamed
from fastfusion.kernels.launch import assumed_gpu


@pytest.mark.parametrize("float32", [False, True])
def test_all_lengths_share_a_few_settings(float32):
    lengths = [*range(1, 600), 1000, 4096, 32768]
    plans = {repr(settings.plan(q, k, 64, float32, assumed_gpu)) for q in lengths for k in (q, 1, 100, 5000)}
    assert len(plans) <= 12


class Allocations(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        if "empty" in operator.name():
            self.total += result.nbytes
        return result


def test_buffers_grow_linearly_with_length():
    def allocated(length):
        qkv = torch.zeros(1, length, 3, 1, 16, dtype=torch.float16)
        arguments = (qkv, None, None, None, torch.ones(1), "bth", 0.0, 10000.0, 0.25, False)
        with mock.patch.object(streamed, "launch") as launch, Allocations() as allocations:
            out, lse = launchers.forward(*arguments)
            launchers.backward(out, out, lse, *arguments)
        assert launch.called
        assert qkv.nbytes < allocations.total < 3 * qkv.nbytes
        return allocations.total

    assert allocated(32768) == 32 * allocated(1024)
