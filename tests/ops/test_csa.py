import pytest
import torch
from torch import nn as torch_nn

from fastfusion import layouts, nn, reference, use_backend


class ByFormula(torch_nn.Module):
    """CSA from torch's own layers, one group at a time, under the EMA module's parameter names."""

    def __init__(self, c):
        super().__init__()
        self.gn, self.conv1x1 = torch_nn.GroupNorm(c, c), torch_nn.Conv2d(c, c, 1)
        self.conv3x3 = torch_nn.Conv2d(c, c, 3, padding=1)
        torch_nn.init.normal_(self.gn.weight)
        torch_nn.init.normal_(self.gn.bias)

    def group(self, g):
        x1 = self.gn(g * self.conv1x1(g.mean(3, True)).sigmoid() * self.conv1x1(g.mean(2, True)).sigmoid())
        x2 = self.conv3x3(g)
        a1, a2 = x1.mean((2, 3)).softmax(1), x2.mean((2, 3)).softmax(1)
        return g * (torch.einsum("bc,bchw->bhw", a1, x2) + torch.einsum("bc,bchw->bhw", a2, x1)).sigmoid()[:, None]

    def forward(self, x):
        return torch.cat([self.group(g) for g in x.split(self.gn.num_channels, 1)], 1)


@pytest.mark.parametrize(("backend", "dtype"), [("reference", torch.float64), ("auto", torch.float32)])
def test_ema_weights_load_and_give_the_same_function(backend, dtype):
    original, module = ByFormula(3).to(dtype), nn.CSA(12, groups=4).to(dtype)
    module.load_state_dict(original.state_dict())
    x = torch.randn(2, 12, 5, 7, dtype=dtype)
    with use_backend(backend):
        torch.testing.assert_close(module(x), original(x))


def test_mag_is_one_csa_for_each_part():
    module, x = nn.MAG(8, "ntu25", groups=2).double(), torch.randn(2, 8, 3, 150, dtype=torch.float64)
    y, first = module(x), 0
    for index, part in enumerate(layouts.resolve("ntu25").parts):
        tokens = [frame * 25 + first + joint for frame in range(6) for joint in range(len(part))]
        weights = [weight[index] for weight in module.weights()]
        torch.testing.assert_close(y[..., tokens], reference.csa(x[..., tokens], *weights))
        first += len(part)


@pytest.mark.parametrize("backend", ["fused", "auto"])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_the_memory_format_is_kept(backend, memory_format, device):
    x = torch.randn(2, 8, 3, 4, device=device).contiguous(memory_format=memory_format)
    with use_backend(backend):
        assert nn.CSA(8, groups=2).to(device)(x).is_contiguous(memory_format=memory_format)


def test_a_module_in_half_precision(device):
    module, x = nn.CSA(8, groups=2).to(device), torch.randn(2, 8, 3, 4, device=device)
    expected = module(x)
    with use_backend("fused"):
        y = module.half()(x.half())
    y.sum().backward()
    torch.testing.assert_close(y.float(), expected, rtol=5e-3, atol=5e-3)
    assert module.gn.bias.grad.dtype == torch.float16


def test_wrong_sizes_are_named(device):
    with pytest.raises(ValueError, match="groups"):
        nn.CSA(20)
    with pytest.raises(ValueError, match=r"\[B, 32, H, W\]"):
        nn.CSA(32)(torch.randn(1, 64, 2, 2))
    with pytest.raises(ValueError, match="whole frames of 25 joints"):
        nn.MAG(16, "ntu25")(torch.randn(1, 16, 2, 120))
    with use_backend("fused"), pytest.raises(RuntimeError, match="more than 128 channels"):
        nn.CSA(129, groups=1).to(device)(torch.randn(1, 129, 2, 2, device=device))
