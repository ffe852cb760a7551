"""What the attention launchers ask of the compiler, of the allocator and of cuDNN."""

from itertools import product
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from fastfusion import ops
from fastfusion.kernels.attention import launchers, settings, streamed
from fastfusion.kernels.attention.layout import Arguments
from fastfusion.kernels.runtime.launch import assumed_gpu, launches
from fastfusion.verify import Case, check
from tests.cudnn_stand_in import standing_in_for_cudnn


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
    seeds = torch.zeros(2, dtype=torch.int32)

    def allocated(length):
        qkv = torch.zeros(1, length, 3, 1, 16, dtype=torch.float16)
        arguments = Arguments(qkv, betas=torch.ones(1), layout="bth", rope_base=10000.0, noise=seeds, dropout_p=0.1)
        with mock.patch.object(streamed, "launch") as launch, Allocations() as allocations:
            out, lse = launchers.forward(*arguments)
            launchers.backward(out, out, lse, False, *arguments)
        assert launch.called
        assert qkv.nbytes < allocations.total < 3 * qkv.nbytes
        return allocations.total

    assert allocated(32768) == 32 * allocated(1024)


@pytest.fixture
def stand_in():
    with standing_in_for_cudnn() as gradients:
        yield gradients


@pytest.mark.parametrize("rope", [True, False])
def test_the_passes_around_cudnn(rope, device, stand_in):
    case = Case("beta_attention_packed", "", lambda: {"qkv": torch.randn(1, 37, 3, 2, 16), "beta": 9.0, "rope": rope})
    before = launches["admit_beta"]
    verdict = check(case, torch.float16, device)
    assert verdict.passed, verdict.worst
    assert launches["admit_beta"] == before + 1


def tokens_first(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def assert_right_in_every_layout(shape, rope, device):
    before = launches["admit_beta"]
    for of_q, of_dout in product((torch.clone, tokens_first), repeat=2):

        def draw(of_q=of_q):
            return {"q": of_q(torch.randn(shape)), "k": torch.randn(shape), "v": torch.randn(shape), "rope": rope}

        def attend(of_dout=of_dout, **arguments):
            out = ops.beta_attention(**arguments)
            out.register_hook(lambda dout: of_dout(dout.contiguous()))
            return out

        verdict = check(Case("beta_attention", "", draw, fusion=attend), torch.float16, device)
        assert verdict.passed, verdict.worst
    assert launches["admit_beta"] == before + 4


@pytest.mark.parametrize("rope", [True, False])
def test_no_earlier_call_leaves_cudnn_a_plan_for_other_strides(rope, device, stand_in):
    x = torch.zeros(2, 2, 5, 16, dtype=torch.float16, device=device)
    for q in (x, tokens_first(x)):  # somebody else's calls
        stand_in(x.permute(1, 0, 2, 3), q, x, x, q, x[..., :1], scale=1.0)
    assert_right_in_every_layout(x.shape, rope, device)


@pytest.mark.gpu
@pytest.mark.parametrize("rope", [True, False])
def test_cudnn_itself_is_right_in_every_layout_after_torchs_own_calls(rope, device):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper takes cuDNN")
    x = torch.randn(2, 2, 1024, 64, dtype=torch.float16, device=device, requires_grad=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        F.scaled_dot_product_attention(x, x, x).backward(torch.randn_like(x).permute(1, 0, 2, 3))
    assert_right_in_every_layout(x.shape, rope, device)
