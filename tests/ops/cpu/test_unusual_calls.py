"""Calls that plain PyTorch allows, and that the CPU kernels must therefore serve or refuse cleanly."""

import sys
from pathlib import Path

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from fastfusion import ops, reference
from fastfusion.verify.calls import as_tuple, differentiate, draw_arguments, function, incoming_gradient
from tests.ops.cpu.cases import CPU, SHARED

TYPICAL = {case.operator: case for case in SHARED if case.batched and case.fusion is None}
each_operator = pytest.mark.parametrize("case", TYPICAL.values(), ids=TYPICAL)


def call(case):
    arguments = draw_arguments(case, torch.float32, CPU)
    return as_tuple(function(case)(**arguments)), arguments


@each_operator
def test_an_output_may_be_changed_in_place(case):
    (outputs, arguments), (others, other_arguments) = call(case), call(case)
    result = differentiate(tuple(y.mul_(2) for y in outputs), arguments)
    torch.testing.assert_close(result, differentiate(tuple(2 * y for y in others), other_arguments), rtol=0, atol=0)


@each_operator
def test_gradients_may_be_batched(case):
    (y, *_), arguments = call(case)
    x = next(x for x in arguments.values() if isinstance(x, torch.Tensor) and x.requires_grad)
    incoming = incoming_gradient(y.expand(2, *y.shape))
    expected = torch.stack([torch.autograd.grad(y, x, dy, retain_graph=True)[0] for dy in incoming])
    torch.testing.assert_close(torch.autograd.grad(y, x, incoming, is_grads_batched=True)[0], expected)


@pytest.mark.parametrize("axis", ["time", "modality"])
@pytest.mark.parametrize("shape", [(2, 0, 3, 2, 4), (2, 3, 0, 2, 4), (2, 3, 3, 0, 4)])
def test_attention_along_an_empty_axis(shape, axis):
    x = torch.zeros(shape, requires_grad=True)
    assert torch.autograd.grad(ops.axis_attention(x, x, x, axis).sum(), x)[0].shape == shape


def test_a_saved_tensor_that_comes_back_in_float16_is_refused():
    x = torch.randn(2, 3, 4, 5, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, lambda saved: saved):
        fused, _ = ops.align_modalities(x)
    with pytest.raises(TypeError, match="float16"):
        fused.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [(3,), (4,), (3, 4)], ids=["q", "k and v", "all"])
@pytest.mark.parametrize(
    "operator",
    [lambda q, k: ops.beta_attention(q, k, k, rope=False), lambda q, k: ops.align_modalities(q)[0] * k.mean()],
    ids=["tiny attention", "alignment"],
)
def test_a_saved_tensor_may_come_back_in_the_other_type(operator, tokens, dtype):
    generator, other = torch.Generator().manual_seed(0), {torch.float32: torch.bfloat16, torch.bfloat16: torch.float32}
    inputs = [torch.randn(2, 2, n, 16, generator=generator).bfloat16().to(dtype).requires_grad_() for n in (3, 4)]

    def gradients(pack):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            y = operator(*inputs)
        return torch.autograd.grad(y, inputs, incoming_gradient(y))

    changed = gradients(lambda x: x.to(other[dtype]) if x.ndim == 4 and x.shape[2] in tokens else x)
    torch.testing.assert_close(changed, gradients(lambda x: x), rtol=0.02, atol=0.02)  # bfloat16's rounding


def test_a_view_with_its_sign_pending_is_read_with_that_sign():
    x = torch.randn(2, 3, 1, 1, dtype=torch.cfloat).conj().imag[:1, :1]
    assert x.is_neg()
    assert torch.equal(ops.bias_act(x, None), x)


def test_a_profiler_sees_the_kernels():
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        ops.bias_act(torch.zeros(2, 3), None)
    assert "fastfusion::cpu_normalise" in {event.name for event in profile.function_events}


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("wrap", [lambda x: x.as_subclass(Tagged), lambda x: TwoTensor(x, x)], ids=["plain", "wrapper"])
def test_a_subclass_gets_the_reference(wrap):
    x = wrap(torch.randn(2, 3, 4, 5, requires_grad=True))
    fused = ops.align_modalities(x)[0].mul_(2)
    assert type(fused) is type(x)
    assert torch.equal(fused, 2 * reference.align_modalities(x)[0])


def test_alignment_compiles_for_any_batch_size():
    compiled = torch.compile(ops.align_modalities, backend="aot_eager", fullgraph=True)
    x = torch.randn(7, 3, 4, 5)
    torch._dynamo.mark_dynamic(x, 0)  # raises if the graph fixes that size
    torch.testing.assert_close(compiled(x), ops.align_modalities(x))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_call_that_needs_few_threads_ends_none():
    def running():
        torch.ones(2**18).add_(1)  # starts all that are missing
        return set(Path("/proc/self/task").iterdir())

    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        before = running()
        ops.bias_act(torch.zeros(4, 16, 1100), None)  # work for two
        assert running() <= before
    finally:
        torch.set_num_threads(threads)
