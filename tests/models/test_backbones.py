import copy

import pytest
import safetensors.torch
import torch

from fastfusion import layouts, reference
from fastfusion.errors import InputError
from fastfusion.models.backbones import STGCN, DeepConvLSTM, MAFormerBackbone, ResNet
from fastfusion.models.graph_network import spatial_partition

timm = pytest.importorskip("timm")


def test_the_partition_splits_neighbours_by_their_distance_from_the_centre():
    graph = spatial_partition(layouts.KINECT20)
    shoulder, elbow, wrist = 4, 5, 6
    assert graph[elbow].nonzero().tolist() == [[0, elbow], [1, shoulder], [2, wrist]]
    for layout in layouts.BUILT_IN.values():
        torch.testing.assert_close(spatial_partition(layout).sum((1, 2)), torch.ones(layout.joints))


def test_stgcn_halves_the_frames_in_blocks_five_and_eight():
    blocks = STGCN("kinect20").blocks
    assert [number for number, block in enumerate(blocks, 1) if block.temporal.conv.stride == (2, 1)] == [5, 8]
    assert len(blocks) == 10


def test_the_classic_stgcn_averages_the_joints_that_the_default_keeps():
    apart, pooled = (STGCN("coco17", 2, (4, 8), keep_joints=keep) for keep in (True, False))
    pooled.load_state_dict(apart.state_dict())
    x = torch.randn(2, 3, 2, 5, 17, 2)
    assert (apart.out_features, pooled.out_features) == (17 * 8, 8)
    torch.testing.assert_close(apart(x).unflatten(-1, (17, 8)).mean(2), pooled(x))
    torch.testing.assert_close(apart(x), apart(x.flip(-1)))  # persons share the weights


def test_stgcn_can_add_bones_and_motion_to_its_input():
    backbone, seen = STGCN("coco17", 2, (4,), bones_and_motion=True), []
    backbone.input_norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].reshape(17, 3, 2, 5)))
    x = torch.randn(17, 2, 5)
    backbone(x.permute(1, 2, 0)[None, None, ..., None])
    joints, bones, motion = seen[0].unbind(1)
    torch.testing.assert_close((joints, bones[9], motion[..., :4]), (x, x[9] - x[7], x.diff()))
    assert not motion[..., 4].any()


def test_the_maformer_backbone_gives_each_step_the_part_means_of_its_window():
    backbone, grids = MAFormerBackbone("coco17", 3, in_channels=2, widths=(16,)), []
    backbone.network.embedding.register_forward_pre_hook(lambda _, inputs: grids.append(inputs[0]))
    backbone.network.blocks[0].register_forward_hook(lambda *call: grids.append(call[2]))
    x = torch.randn(2, 3, 2, 6, 17, 1)
    features = backbone(x)
    assert features.shape == (2, 3, backbone.out_features) == (2, 3, 5 * 16)
    torch.testing.assert_close(grids[0][:, :, 1, 17 * 4], x[:, 1, :, 4, 0, 0])
    torch.testing.assert_close(features[:, 2, :16], grids[1][:, :, 2].unflatten(2, (6, 17))[..., :5].mean((2, 3)))


def test_absent_clips_stay_out_of_the_maformer_backbones_statistics():
    backbone = MAFormerBackbone("coco17", 2, widths=(16,), bones_and_motion=True).double()
    alone, x = copy.deepcopy(backbone), torch.randn(3, 2, 3, 6, 17, 2, dtype=torch.float64)
    present = torch.tensor([True, False, True])
    torch.testing.assert_close(backbone(x, present[:, None].expand(-1, 2))[present], alone(x[present]))
    torch.testing.assert_close(backbone.state_dict(), alone.state_dict())


def test_maformers_pose_branch_gives_each_step_its_mean_and_the_clips_maximum():
    backbone, x = MAFormerBackbone("coco17", 2, widths=(16,), pose_widths=(4,)).eval(), torch.randn(3, 2, 3, 6, 17, 1)
    seen = []
    backbone.network.pose.register_forward_hook(lambda *call: seen.append(call[2]))
    _, pose = backbone(x).split(backbone.voting_branches, 2)
    first, second, maximum = seen[0].chunk(3, 1)
    torch.testing.assert_close(pose.flatten(1), torch.cat([first, maximum, second, maximum], 1))


@pytest.mark.parametrize(("classic", "shortest", "lstm_steps"), [(True, 17, 84), (False, 45, 14)])
def test_deepconvlstm_convolutions_are_unpadded(classic, shortest, lstm_steps):
    backbone, shapes = DeepConvLSTM(6, classic=classic), []
    backbone.lstm.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    assert backbone(torch.randn(1, 2, 100, 6)).shape == backbone(torch.randn(1, 2, shortest, 6)).shape == (1, 2, 128)
    assert shapes == [(2, lstm_steps, 64 * 6), (2, 1, 64 * 6)]
    with pytest.raises(ValueError, match=f"window ≥ {shortest}"):
        backbone(torch.randn(1, 2, shortest - 1, 6))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: STGCN("coco17", 2, (4, 8)), (2, 5, 17, 2)),
        (lambda: DeepConvLSTM(3, 4, 8), (50, 3)),
        (lambda: ResNet("resnet18", temporal_shift=True, weights="random"), (3, 32, 32)),
    ],
)
def test_masked_clips_stay_out_of_the_batch_statistics(make, shape):
    masked = make().double()
    alone, x = copy.deepcopy(masked), torch.rand(3, 2, *shape).double()
    present = torch.tensor([True, False, True])
    torch.testing.assert_close(masked(x, present[:, None].expand(3, 2))[present], alone(x[present]))
    torch.testing.assert_close(masked.state_dict(), alone.state_dict())


@pytest.mark.parametrize(("architecture", "shift"), [("resnet50", False), ("resnet50", True), ("resnet18", False)])
def test_resnet_equals_timms(architecture, shift, tmp_path):
    theirs = timm.create_model(architecture, zero_init_last=False).eval()
    for name, buffer in theirs.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 1.5).sub_(0 if "var" in name else 1)
    path = tmp_path / ("weights.safetensors" if shift else "weights.pth")
    (safetensors.torch.save_file if shift else torch.save)(theirs.state_dict(), path)
    ours = ResNet(architecture, temporal_shift=shift, weights=path).eval()
    for name, module in theirs.named_modules():
        if shift and name.endswith(".conv1"):
            module.register_forward_pre_hook(lambda _, inputs: reference.temporal_shift(inputs[0][None])[0])
    frames = torch.rand(3, 3, 32, 32)
    mean, deviation = (torch.tensor(theirs.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    with torch.no_grad():
        expected = theirs.forward_features((frames - mean) / deviation).mean((2, 3))
        assert (ours(frames[None])[0] - expected).norm() < 1e-5 * expected.norm()


def test_weights_that_cannot_be_fetched_stop_with_the_alternatives(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(InputError, match=r'timm/resnet50\.a1_in1k could not be fetched.*weights file or "random"'):
        ResNet()


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_weights_file_is_never_executed_and_a_wrong_one_is_named(tmp_path):
    torch.save({"conv1.weight": Payload(tmp_path / "ran")}, tmp_path / "code.pth")
    torch.save({"conv1.weight": torch.zeros(1)}, tmp_path / "other.pth")
    for name in ("code.pth", "other.pth", "missing.pth"):
        with pytest.raises(InputError, match=name):
            ResNet("resnet18", weights=tmp_path / name)
    assert not (tmp_path / "ran").exists()
