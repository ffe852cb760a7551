import copy

import pytest
import torch
import torch.nn.functional as F

from fastfusion import ops, use_backend
from fastfusion.bench.peers.ucfformer import PlainUCFFormer
from fastfusion.kernels.runtime.launch import launches
from fastfusion.models import UCFFormer
from fastfusion.models.backbones import STGCN, DeepConvLSTM

STEPS = 4


class OwnBackbone(torch.nn.Module):
    """Knows nothing of masks, and has batch statistics."""

    out_features = 6

    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(5, 6), torch.nn.BatchNorm1d(STEPS)

    def forward(self, x):
        return self.norm(self.linear(x))


def model_and_inputs(names="abc", batch=4, **options):
    model = UCFFormer(3, {name: OwnBackbone() for name in names}, dim=16, heads=2, layers=1, steps=STEPS, **options)
    return model, {name: torch.randn(batch, STEPS, 5) for name in names}


def gradients(model, *arguments, **options):
    model.zero_grad()
    logits, similarity = model(*arguments, **options)
    labels = torch.arange(len(logits), device=logits.device) % 3
    (F.cross_entropy(logits, labels) + 0.2 * ops.contrastive_loss(similarity)).backward()
    return {"logits": logits, "similarity": similarity} | {name: p.grad for name, p in model.named_parameters()}


def real_model_and_inputs(**options):
    backbones = {"skeleton": STGCN("coco17", 2, (4, 8)), "inertial": DeepConvLSTM(3, 4, 8), "own": OwnBackbone()}
    shapes = {"skeleton": (2, 3, 17, 1), "inertial": (45, 3), "own": (5,)}
    model = UCFFormer(3, backbones, dim=32, heads=2, layers=1, steps=STEPS, **options)
    return model, {name: torch.randn(3, STEPS, *shape) for name, shape in shapes.items()}


@pytest.mark.parametrize(("fusion", "masked"), [("simultaneous", False), ("sequential", True), ("full", True)])
def test_fused_and_reference_backends_agree_on_a_whole_model(fusion, masked, device):
    model, inputs = real_model_and_inputs(fusion=fusion, modality_heads=masked)
    mask = ~torch.eye(3, dtype=torch.bool, device=device) if masked else None
    inputs, results = {name: x.to(device) for name, x in inputs.items()}, {}
    before = launches.copy()
    for backend in ("reference", "fused"):
        with use_backend(backend), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            twin = copy.deepcopy(model).to(device)
            results[backend] = gradients(twin, inputs, mask) | dict(twin.named_buffers())
    for kernel in ("linear_act_backward", "add_layer_norm_backward"):
        assert launches[kernel] > before[kernel]
    torch.testing.assert_close(results["fused"], results["reference"], rtol=1e-3, atol=1e-4)


def test_equals_the_model_built_from_torchs_modules():
    model, inputs = real_model_and_inputs()
    labels = torch.arange(3)
    plain_loss, plain_logits = PlainUCFFormer(model, F.scaled_dot_product_attention)(inputs, labels)
    logits, similarity = model(inputs)
    torch.testing.assert_close(logits, plain_logits)
    torch.testing.assert_close(F.cross_entropy(logits, labels) + 0.2 * ops.contrastive_loss(similarity), plain_loss)


@pytest.mark.parametrize("fusion", ["simultaneous", "sequential", "full", "none"])
@pytest.mark.parametrize(("names", "mcanet", "pairs"), [("a", True, 0), ("abcde", True, 4), ("ab", False, 0)])
def test_any_number_of_modalities_trains_every_parameter(fusion, names, mcanet, pairs):
    results = gradients(*model_and_inputs(names, fusion=fusion, mcanet=mcanet))
    assert (results["logits"].shape, results["similarity"].shape) == ((4, 3), (4, pairs))
    assert all(value is not None and value.isfinite().all() for value in results.values())


@pytest.mark.parametrize("mcanet", [True, False])
def test_absent_inputs_reach_neither_the_result_nor_the_batch_statistics(mcanet):
    model, inputs = model_and_inputs(mcanet=mcanet)
    twin, alone = copy.deepcopy(model), copy.deepcopy(model.backbones["a"])
    mask = torch.ones(4, 3, dtype=torch.bool)
    mask[1, 0] = mask[2, 2] = False  # one clip lacks the main modality
    spoiled = {name: x.where(mask[:, index, None, None], torch.nan) for index, (name, x) in enumerate(inputs.items())}
    torch.testing.assert_close(gradients(model, spoiled, mask), gradients(twin, inputs, mask))
    alone(inputs["a"][mask[:, 0]])
    torch.testing.assert_close(model.backbones["a"].state_dict(), alone.state_dict())


def test_a_backbone_without_input_gets_zero_gradients_and_keeps_its_statistics():
    model, inputs = model_and_inputs()
    before = copy.deepcopy(model.backbones["a"].state_dict())
    masked = gradients(model, inputs, torch.tensor([[False, True, True]] * 4))
    torch.testing.assert_close(gradients(model, {name: inputs[name] for name in "bc"}), masked)
    assert not any(gradient.any() for name, gradient in masked.items() if ".a." in name)
    assert masked["backbones.b.linear.weight"].any()
    torch.testing.assert_close(model.backbones["a"].state_dict(), before)


def test_an_input_may_hold_only_some_clips():
    model, inputs = model_and_inputs()
    mask = torch.ones(4, 3, dtype=torch.bool)
    mask[[0, 2], 0] = False
    rows = torch.tensor([3, 1, 0])  # the last is padding
    packed = gradients(model, inputs | {"a": inputs["a"][rows]}, mask, {"a": rows})
    torch.testing.assert_close(packed, gradients(model, inputs, mask))


def test_single_steps_may_be_absent():
    model, inputs = real_model_and_inputs()
    mask = torch.ones(3, 3, STEPS, dtype=torch.bool)
    mask[0, :2, 1] = False
    expected = gradients(model, inputs, mask)
    inputs["skeleton"][0, 1] = inputs["inertial"][0, 1] = torch.nan
    torch.testing.assert_close(gradients(model, inputs, mask), expected)


def test_a_frozen_backbones_features_stand_in_for_its_input():
    model, inputs = model_and_inputs()
    model.freeze("a")
    assert not model.train().backbones["a"].training
    features = {"a": model.backbones["a"](inputs["a"])}
    expected = gradients(model, inputs)
    torch.testing.assert_close(gradients(model, {name: inputs[name] for name in "bc"}, features=features), expected)
    assert expected["backbones.a.linear.weight"] is None


@pytest.mark.parametrize("backend", ["reference", "fused"])
@pytest.mark.parametrize(("factor", "similarity"), [(-1.0, -1.0), (0.0, 0.0)])
def test_the_loss_stays_finite_at_zero_and_negative_similarities(backend, factor, similarity, device):
    model, inputs = model_and_inputs("ab", fusion="none")
    model.backbones["b"].load_state_dict(model.backbones["a"].state_dict())
    model.projections["b"].load_state_dict({k: factor * v for k, v in model.projections["a"].state_dict().items()})
    with use_backend(backend):
        results = gradients(model.to(device), dict.fromkeys("ab", inputs["a"].to(device)))
    torch.testing.assert_close(results["similarity"].cpu(), torch.full((4, 1), similarity))
    assert all(value.isfinite().all() for value in results.values())
    assert results["projections.b.weight"].any()


def test_compiles_as_one_graph_for_inference():
    model, inputs = model_and_inputs()
    mask = ~torch.eye(4, 3, dtype=torch.bool)
    compiled = torch.compile(model.eval(), fullgraph=True, backend="eager")
    with torch.no_grad():
        torch.testing.assert_close(compiled(inputs, mask), model(inputs, mask))


def test_wrong_arguments_are_named():
    model, inputs = model_and_inputs()
    with pytest.raises(ValueError, match="out_features"):
        UCFFormer(3, {"a": torch.nn.Identity()})
    with pytest.raises(ValueError, match="one or more of a, b, c, not"):
        model({"depth": inputs["a"]})
    with pytest.raises(ValueError, match=r"mask must have shape \[B, 3\]"):
        model(inputs, torch.ones(4, 2, dtype=torch.bool))
    with pytest.raises(ValueError, match="'a' must hold 2 clips, not 4"):
        model(inputs, torch.ones(2, 3, dtype=torch.bool))
    with pytest.raises(ValueError, match="equally many clips"):
        model(inputs | {"b": inputs["b"][:2]})
    with pytest.raises(TypeError, match="'b' must be a tensor"):
        model(inputs | {"b": None})
    model.backbones["a"].out_features = 7
    with pytest.raises(ValueError, match=r"features of 'a' must have shape \[B, 4, 7\]"):
        model(inputs)


def test_the_logits_are_the_mean_of_the_votes_of_the_present_modalities():
    model, inputs = model_and_inputs(modality_heads=True)
    mask = ~torch.eye(4, 3, dtype=torch.bool)
    votes, logits = model.eval()(inputs, mask, votes=True)[0], model(inputs, mask)[0]
    torch.testing.assert_close(logits[0], votes[0, [0, 2, 3]].mean(0))
    torch.testing.assert_close(logits[3], votes[3].mean(0))
    torch.testing.assert_close(model(inputs)[0][3], logits[3])
    changed = model(inputs | {"b": -inputs["b"]}, mask, votes=True)[0]
    assert (changed[3] != votes[3]).any(-1).tolist() == [True, False, True, False]
