import pytest
import torch
import torch.nn.functional as F

from fastfusion import nn, ops, use_backend


@pytest.mark.parametrize("backend", ["reference", "fused"])
def test_linear_act_takes_over_a_torch_linear(backend, device):
    linear, ours = torch.nn.Linear(24, 10).to(device), nn.LinearAct(24, 10, gelu=True).to(device)
    ours.load_state_dict(linear.state_dict())
    x = torch.randn(2, 3, 24, device=device)
    with use_backend(backend):
        torch.testing.assert_close(ours(x), F.gelu(linear(x)))


@pytest.mark.parametrize("backend", ["reference", "fused"])
def test_each_norm_of_a_stack_takes_its_own_slice(backend, device):
    norms = nn.AddLayerNorm(12, stacks=2).to(device)
    for parameter in norms.parameters():
        torch.nn.init.normal_(parameter)
    x, residual = torch.randn(2, 2, 2, 5, 12, device=device)
    with use_backend(backend):
        normed, total = norms(x, residual)
    torch.testing.assert_close(total, x + residual)
    for stack in range(2):
        torch.testing.assert_close(
            normed[stack], F.layer_norm(total[stack], (12,), norms.weight[stack], norms.bias[stack])
        )


@pytest.mark.parametrize("used", [0, 1])
def test_either_output_of_add_layer_norm_may_go_unused(used, device):
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in [(3, 8), (3, 8), 8, 8]]
    gradients = {}
    for backend in ("reference", "fused"):
        with use_backend(backend):
            loss = ops.add_layer_norm(*inputs)[used].square().sum()
        gradients[backend] = torch.autograd.grad(loss, inputs, materialize_grads=True)
    torch.testing.assert_close(gradients["fused"], gradients["reference"])


def test_a_stack_needs_one_slice_of_input_for_each_layer():
    with pytest.raises(ValueError, match=r"weight must have shape \[3, O, 4\]"):
        nn.LinearAct(4, 4, stacks=2)(torch.zeros(3, 5, 4))


@pytest.mark.parametrize("stacks", [None, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_many_rows_without_gelu_go_to_the_library_with_the_same_result(stacks, dtype, device):
    layer = nn.LinearAct(24, 136, stacks=stacks).to(device)
    x = torch.randn(2, 24, 515, device=device).to(dtype).mT.requires_grad_()
    incoming = torch.randn(2, 515, 136, device=device).to(dtype)
    results = {}
    for backend, inputs in (("fused", x), ("reference", x.double())):
        with use_backend(backend):
            y = layer(inputs)
        results[backend] = (y, *torch.autograd.grad(y, (x, *layer.parameters()), incoming.to(y.dtype)))
    for found, expected in zip(*results.values(), strict=True):
        assert (found - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()


def test_the_kernels_gelu_is_as_exact_as_float32(device):
    x = torch.linspace(-9, 9, 1001, device=device)[:, None].requires_grad_()
    with use_backend("fused"):
        y = ops.linear_act(x, torch.ones(1, 1, device=device), torch.zeros(1, device=device), gelu=True)
    exact = F.gelu(x.double())
    torch.testing.assert_close(y.double(), exact, rtol=4e-7, atol=4e-7)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, exact)), rtol=0, atol=1e-6)
