"""What the attention launchers ask of the compiler, of the allocator and of cuDNN."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastfusion.kernels.attention import cudnn, launchers, settings, streamed
from fastfusion.kernels.runtime.launch import assumed_gpu, launches
from fastfusion.verify import Case, check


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


@pytest.mark.parametrize("rope", [True, False])
def test_the_passes_around_cudnn(rope, device, monkeypatch):
    """Ordinary attention in plain PyTorch stands in for cuDNN's, so that this needs no Hopper GPU."""

    def attention(q, k, v, *_, scale):
        scores = scale * q.float() @ k.float().mT
        return (scores.softmax(-1) @ v.float()).to(q.dtype), scores.logsumexp(-1, keepdim=True)

    def gradients(*arguments, scale):
        dout, q, k, v, out, lse = (x.float() for x in arguments[:6])
        p = (scale * q @ k.mT - lse).exp()
        ds = scale * p * (dout @ v.mT - (dout * out).sum(-1, keepdim=True))
        return (ds @ k).half(), (ds.mT @ q).half(), (p.mT @ dout).half()

    monkeypatch.setattr(cudnn, "serves", lambda *_: True)
    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_cudnn_attention", attention)
    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_cudnn_attention_backward", gradients)
    case = Case("beta_attention_packed", "", lambda: {"qkv": torch.randn(1, 37, 3, 2, 16), "beta": 9.0, "rope": rope})
    before = launches["admit_beta"]
    verdict = check(case, torch.float16, device)
    assert verdict.passed, verdict.worst
    assert launches["admit_beta"] == before + 1
