"""Tiny random models of transformers, under our attention and under their own eager one."""

import copy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import fastfusion

SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 4}
MODELS = {
    "gpt_oss": GROUPED | {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 3},
    "llama": GROUPED,
    "bert": SIZES,
}


@pytest.fixture(scope="module")
def build():
    # transformers imports a package named `kernels`, which the checkout's folder of that name would hide.
    with mock.patch.object(sys, "path", [p for p in sys.path if not (Path(p) / "kernels/attention").is_dir()]):
        pytest.importorskip("transformers.modeling_utils")
    from transformers import AutoConfig, AutoModel

    fastfusion.register_with_transformers()

    def build(name, **options):
        config = AutoConfig.for_model(name, **options, initializer_range=0.4)
        ours, theirs = (
            AutoModel.from_config(copy.deepcopy(config), attn_implementation=attention).eval()
            for attention in ("fastfusion", "eager")
        )
        ours.load_state_dict(theirs.state_dict())
        return ours, theirs

    return build


def outcome(model, tokens, present):
    y = model(tokens, attention_mask=present).last_hidden_state[present]
    return y, torch.autograd.grad(y.sin().mean(), list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_with_padding(name, build):
    ours, theirs = build(name, **MODELS[name])
    tokens, present = torch.randint(16, (2, 7)), torch.arange(7) >= torch.tensor([[0], [2]])
    function = "beta_attention" if name == "gpt_oss" else "scaled_dot_product_attention"
    with mock.patch.object(fastfusion.ops, function, wraps=getattr(fastfusion.ops, function)) as spy:
        assert_close(outcome(ours, tokens, present), outcome(theirs, tokens, present), rtol=1e-3, atol=1e-4)
    assert spy.call_count == 2


@pytest.mark.parametrize("name", ["gpt_oss", "llama"])
def test_decoding_with_a_cache(name, build):
    (ours, theirs), tokens = build(name, **MODELS[name]), torch.randint(16, (2, 7))
    cache = ours(tokens[:, :4], use_cache=True).past_key_values
    last = [ours(part, past_key_values=cache).last_hidden_state for part in (tokens[:, 4:6], tokens[:, 6:])]
    assert_close(torch.cat(last, 1), theirs(tokens).last_hidden_state[:, 4:], rtol=1e-3, atol=1e-4)


def test_capped_logits_are_refused(build):
    ours, _ = build("gemma2", **GROUPED)
    with pytest.raises(ValueError, match="softcap"):
        ours(torch.randint(16, (1, 3)))


def test_convert_says_what_to_do(build):
    report = fastfusion.convert(build("llama", **GROUPED)[1])
    assert set(report.left.values()) == {"LlamaAttention needs fastfusion.register_with_transformers"}
