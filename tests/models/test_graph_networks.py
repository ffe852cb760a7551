import copy

import pytest
import torch
from torch.nn import functional as F

from fastfusion import layouts, models, use_backend
from fastfusion.models import ctrgcn, stgcn
from fastfusion.models.graph_network import spatial_partition
from fastfusion.nn import fold_batch_norms
from tests.models.test_maformer import STICK, step

both = pytest.mark.parametrize("network", [models.STGCN, models.CTRGCN])
GRAPH = spatial_partition(STICK)


def stirred(module):
    with torch.no_grad():  # initial ones and zeros would hide a misplaced weight
        for weight in module.parameters():
            weight += 0.3 * torch.randn_like(weight)
    return module


def norm(x, layer, channels=slice(None)):
    return F.batch_norm(x, None, None, layer.weight[channels], layer.bias[channels], training=True)


def along_time(x, weight, stride=1, dilation=1):
    """x is [N,C,T,V], and the kernel lies along either of the weight's last axes."""
    weight = weight.flatten(2)[..., None]
    return F.conv2d(x, weight, None, (stride, 1), (weight.shape[2] // 2 * dilation, 0), (dilation, 1))


def projected(x, layer, stride=1):
    return x if layer is None else norm(along_time(x, layer.conv.weight, stride), layer.norm)


@pytest.mark.parametrize(("network", "classes", "millions"), [(models.STGCN, 60, "3.1"), (models.CTRGCN, 120, "1.46")])
def test_parameter_counts_are_the_published_ones(network, classes, millions):
    count = sum(weight.numel() for weight in network(classes).parameters())
    assert f"{count / 1e6:.{len(millions) - 2}f}" == millions


@pytest.mark.parametrize(("width", "stride"), [(4, 1), (8, 2)])
def test_an_stgcn_block_follows_its_formula(width, stride):
    block, x = stirred(stgcn.Block(4, width, 6, first=False)).double(), torch.randn(2, 4, 7, 6).double()
    weights = block.spatial.conv.weight.view(width, 3, 4)
    mixed = sum(
        torch.einsum("uv,oc,nctv->notu", GRAPH[:, k] * block.edge_weights[:, k], weights[:, k], x) for k in range(3)
    )
    inner = norm(mixed, block.spatial.norm).relu()
    expected = (projected(inner, block.temporal, stride) + projected(x, block.shortcut, stride)).relu()
    torch.testing.assert_close(block(x, GRAPH, None), expected)


def refined_convolution(x, layer):
    """One clip [C,T,V], pair of joints by pair of joints."""
    result = x.new_zeros(layer.value.shape[1], *x.shape[1:])
    queries, keys = layer.query_and_key(x.mean(1).T).view(6, 2, 3, -1).unbind(1)
    for k, u, v in torch.cartesian_prod(torch.arange(3), torch.arange(6), torch.arange(6)):
        refinement = F.linear(torch.tanh(queries[u, k] - keys[v, k]), layer.lift[k, :, :-1], layer.lift[k, :, -1])
        value = F.linear(x[:, :, v].T, layer.value[k, :, :-1], layer.value[k, :, -1]).T
        result[:, :, u] += (layer.shared[k, u, v] + layer.alpha * refinement)[:, None] * value
    return result


@pytest.mark.parametrize(("width", "stride"), [(4, 1), (8, 2)])
def test_a_ctrgcn_block_follows_its_formula(width, stride):
    block, x = stirred(ctrgcn.Block(4, width, GRAPH, first=False)).double(), torch.randn(2, 4, 7, 6).double()
    mixed = torch.stack([refined_convolution(clip, block.spatial) for clip in x])
    inner = (norm(mixed, block.spatial_norm) + projected(x, block.spatial_shortcut)).relu()
    temporal, narrow = block.temporal, width // 4
    first, second, third = projected(inner, temporal.reduce).relu().split(narrow, 1)
    branches = [
        along_time(first, temporal.dilated[0].weight, stride),
        along_time(second, temporal.dilated[1].weight, stride, dilation=2),
        F.max_pool2d(third, (3, 1), (stride, 1), (1, 0)),
        along_time(inner, temporal.pointwise.weight, stride),
    ]
    normed = [norm(branch, temporal.norm, slice(i * narrow, (i + 1) * narrow)) for i, branch in enumerate(branches)]
    expected = (torch.cat(normed, 1) + projected(x, block.shortcut, stride)).relu()
    torch.testing.assert_close(block(x.mT).mT, expected)


def test_ctrgcn_starts_from_the_skeletons_own_graph():
    layer = models.CTRGCN(2, "kinect20", widths=(4,)).blocks[0].spatial
    own, inwards, outwards = (graphs[0] for graphs in layer.graphs(torch.randn(1, 20, 5, 3)))
    elbow = 5
    assert torch.equal(own, torch.eye(20))
    assert inwards[elbow].nonzero().tolist() == [[layouts.KINECT20.parents[elbow]]]
    assert outwards[elbow].nonzero().tolist() == [[elbow + 1]]


@both
def test_the_kernels_and_skipping_absent_bodies_change_no_result(network):
    model = stirred(network(5, STICK, widths=(8, 16), bones_and_motion=True))
    x = torch.randn(4, 3, 7, 6, 2)
    x[1:, ..., 1] = 0
    with use_backend("reference"):
        exact = step(copy.deepcopy(model).double(), x.double())
    for options in ({}, {"bodies": 5}):
        torch.testing.assert_close(step(model, x, **options), exact, rtol=1e-3, atol=1e-4, check_dtype=False)


@both
@pytest.mark.parametrize("layout", layouts.BUILT_IN)
def test_any_layout_and_length_survives_folding(network, layout):
    model = stirred(network(5, layout, in_channels=2, widths=(4, 8), dropout=0.5)).eval()
    folded = copy.deepcopy(model)
    fold_batch_norms(folded)
    for frames in (1, 5):
        x = torch.randn(2, 2, frames, layouts.resolve(layout).joints, 1)
        torch.testing.assert_close(folded(x), model(x), rtol=1e-4, atol=1e-4)


def test_bad_settings_and_shapes_are_named():
    with pytest.raises(ValueError, match="multiple of 4"):
        models.CTRGCN(5, widths=(6,))
    with pytest.raises(ValueError, match="one or more positive"):
        models.STGCN(5, widths=())
    with pytest.raises(ValueError, match="25"):
        models.CTRGCN(5, widths=(4,))(torch.zeros(1, 3, 4, 20, 1))
