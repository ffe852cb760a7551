import pytest
import torch

from fastfusion import nn
from fastfusion.bench.peers.ucfformer import PlainEncoder, broadcast_attention


def encoder(fusion, **options):
    module = nn.FTMT(16, 2, 2, 4, fusion=fusion, **options).double()
    for parameter in module.parameters():  # or the two stacks' norms would be equal
        torch.nn.init.normal_(parameter, std=0.3)
    return module


@pytest.mark.parametrize("fusion", ["simultaneous", "sequential", "full"])
def test_a_time_layer_and_a_modality_layer_have_the_papers_parameter_count(fusion):
    with torch.device("meta"):
        one, two = (sum(p.numel() for p in nn.FTMT(layers=n, fusion=fusion).parameters()) for n in (1, 2))
    assert two - one == 3_155_968


@pytest.mark.parametrize(
    ("fusion", "axes"),
    [
        ("simultaneous", [("time", "modality")] * 2),
        ("sequential", [("time",), ("modality",)] * 2),
        ("full", [("time",)] * 4),
    ],
)
def test_equals_the_encoder_built_from_torchs_modules(fusion, axes):
    ours, z = encoder(fusion).float(), torch.randn(2, 3, 4, 16)
    assert [layer.axes for layer in ours.layers] == axes
    torch.testing.assert_close(ours(z), PlainEncoder(ours)(z))
    torch.testing.assert_close(ours(z), PlainEncoder(ours, broadcast_attention)(z))


def test_no_fusion_has_no_parameters_and_returns_its_input():
    module, z = encoder("none"), torch.randn(2, 3, 4, 16)
    assert not list(module.parameters())
    assert torch.equal(module(z), z)


@pytest.mark.parametrize("fusion", ["simultaneous", "sequential", "full"])
def test_one_modality_has_time_layers_only(fusion):
    module = encoder(fusion, modalities=1)
    assert [layer.axes for layer in module.layers] == [("time",)] * 2
    assert module(torch.randn(2, 1, 4, 16).double()).shape == (2, 1, 4, 16)


@pytest.mark.parametrize("fusion", ["simultaneous", "sequential", "full", "none"])
def test_an_absent_modality_is_as_if_it_did_not_exist(fusion):
    module, z = encoder(fusion), torch.randn(2, 3, 4, 16).double()
    mask = torch.ones(2, 3, 4, dtype=torch.bool)
    mask[:, 0], z[:, 0] = False, torch.nan
    masked = module(z.requires_grad_(), mask)
    masked.sum().backward()
    torch.testing.assert_close(masked[:, 1:], module(z[:, 1:]))
    assert not masked[:, 0].any()
    assert all(x.grad.isfinite().all() for x in (z, *module.parameters()))


@pytest.mark.parametrize(
    ("options", "name"), [({"fusion": "late"}, "fusion"), ({"heads": 7}, "heads"), ({"layers": 0}, "layers")]
)
def test_wrong_settings_are_named(options, name):
    with pytest.raises(ValueError, match=name):
        nn.FTMT(**options)


def test_a_wrong_number_of_steps_is_refused():
    with pytest.raises(ValueError, match=r"z must have shape \[B, N, 4, 16\]"):
        encoder("sequential")(torch.zeros(2, 3, 1, 16))
