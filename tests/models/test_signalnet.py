import copy

import pytest
import torch

from fastfusion import use_backend
from fastfusion.models import UCFFormer
from fastfusion.models.backbones import SignalNet
from fastfusion.models.backbones.signalnet import LAGS, QUIET, SHORTEST_WINDOW
from fastfusion.nn import fold_batch_norms

WINDOW, OVERVIEW = 40, 8


def backbone():
    return SignalNet(3, 4, 8, overview=OVERVIEW)


def clips(batch=3):
    return torch.randn(batch, 2, WINDOW + OVERVIEW, 3)


def measures(x):
    """What the texture branch measures in the first step of a signal with one channel."""
    network, seen = SignalNet(1, 4, 8, overview=0), []
    network.texture.norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    network.eval()(x[None, None, :, None])
    return seen[0].flatten().chunk(2)[0]


def test_the_measures_of_a_ramp():
    level, middle, changes, _ = measures(torch.arange(64.0)).split([1, 4, len(LAGS), 8])
    assert level.tolist() == [31.5]
    assert middle.tolist() == [19.5, 27.5, 35.5, 43.5]
    torch.testing.assert_close(changes.exp(), torch.tensor(LAGS) + QUIET)


def test_a_faint_movement_beside_gravity_survives_bfloat16():
    movement = 0.004 * torch.randn(64)
    torch.manual_seed(0)
    exact = measures(movement)
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(measures(movement + 3)[5:], exact[5:], atol=0.02, rtol=0)


def test_a_clips_features_do_not_depend_on_its_batch_and_survive_folding():
    network, x = backbone(), clips()
    network(x)
    expected = network.eval()(x)
    torch.testing.assert_close(network(x[1:2]), expected[1:2])
    fold_batch_norms(network)
    torch.testing.assert_close(network(x), expected)


def test_masked_clips_stay_out_of_the_batch_statistics():
    masked, x, present = backbone().double(), clips().double(), torch.tensor([True, False, True])
    alone = copy.deepcopy(masked)
    torch.testing.assert_close(masked(x, present[:, None].expand(3, 2))[present], alone(x[present]))
    torch.testing.assert_close(masked.state_dict(), alone.state_dict())


def test_the_backends_agree_and_a_constant_signal_has_finite_gradients(device):
    network, x, results = backbone().to(device), clips().to(device), []
    x[0], x[..., 2] = 0, 1
    for name in ("reference", "fused"):
        twin = copy.deepcopy(network)
        with use_backend(name), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            features = twin(x)
            features.square().mean().backward()
        results.append([features, *(parameter.grad for parameter in twin.parameters())])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_windows_of_any_length_from_the_shortest():
    network = backbone()
    for window in (SHORTEST_WINDOW, 255):
        assert network(torch.randn(2, 3, window + OVERVIEW, 3)).shape == (2, 3, network.out_features)
    with pytest.raises(ValueError, match=f"samples ≥ {SHORTEST_WINDOW + OVERVIEW}"):
        network(torch.randn(2, 3, SHORTEST_WINDOW + OVERVIEW - 1, 3))


def test_each_branch_votes_from_its_own_input_and_only_where_its_modality_is_present():
    backbones = {"watch": backbone(), "phone": SignalNet(3, 4, 8, overview=0)}
    model = UCFFormer(5, backbones, dim=16, heads=2, layers=1, steps=2, modality_heads=True).eval()
    inputs = {"watch": clips(), "phone": clips()}
    votes, _ = model(inputs, votes=True)
    for part, moved in [(slice(WINDOW), [True, True, False, False]), (slice(WINDOW, None), [True, False, True, False])]:
        changed = inputs["watch"].clone()
        changed[:, :, part] += 1
        assert (model(inputs | {"watch": changed}, votes=True)[0] != votes).any(2).any(0).tolist() == moved

    mask = torch.tensor([[True, True], [True, False], [False, True]])
    votes, _ = model(inputs, mask, votes=True)
    shares = torch.tensor([[1 / 3, 1 / 6, 1 / 6, 1 / 3], [1 / 2, 1 / 4, 1 / 4, 0], [1 / 2, 0, 0, 1 / 2]])
    torch.testing.assert_close(model(inputs, mask)[0], (shares[..., None] * votes).sum(1))
    assert torch.equal(model.voters(mask), shares > 0)
