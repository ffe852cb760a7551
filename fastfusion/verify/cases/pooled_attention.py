from typing import Any

import torch
from torch.nn import Parameter

from fastfusion.verify.case import BFLOAT16, FLOAT32, Case

_TENSORS = {
    "attention_map": ("q", "k"),
    "pooled_attention": ("q", "k", "x"),
    "pooled_attention_packed": ("qk", "x"),
}


def _case(
    label: str,
    sizes: tuple[int, int, int, int, int, int],
    operator: str = "pooled_attention_packed",
    size: float = 1.5,
    shared_logit: float = 0.0,
    changes: dict[str, Any] | None = None,
    batched: bool = False,
    **options: Any,
) -> Case:
    batch, segments, tokens, heads, head_size, channels = sizes

    def draw() -> dict[str, Any]:
        qk = size * torch.randn(batch, segments, tokens, 2, heads, head_size)
        if shared_logit:  # one channel adds it to every score of a row, with alternating signs, so none is one-hot
            qk[..., 0] = (shared_logit * head_size**0.5) ** 0.5
            qk[:, :, ::2, 0, :, 0] *= -1
        tensors = {
            "q": qk[:, :, :, 0],
            "k": qk[:, :, :, 1],
            "qk": qk,
            "x": torch.randn(batch, segments, tokens, channels),
        }
        return {
            **{name: tensors[name] for name in _TENSORS[operator]},
            **({"bias": Parameter(torch.randn(2, heads, head_size))} if operator.endswith("packed") else {}),
            "alpha": Parameter(torch.randn(heads)),
            "prior": Parameter(torch.randn(heads, tokens, tokens) / tokens),
            "beta": Parameter(0.5 + torch.rand(heads)),
        } | (changes or {})

    return Case(operator, label, draw, batched=_TENSORS[operator] if batched else (), **options)


def _draw_apply_map() -> dict[str, Any]:
    return {"map": torch.randn(2, 2, 5, 5), "x": torch.randn(2, 2, 5, 16)}


BARE = {"bias": None, "alpha": None, "prior": None, "beta": 0.0, "rope": False, "scale": 0.1}
RELU_LAST = {"activation": "relu", "beta": 1.0, "alpha": None, "prior": None}  # the rule sees a kink only in an output

CASES = [
    *(_case("2×2×5", (2, 2, 5, 2, 16, 16), operator, batched=True) for operator in _TENSORS),
    Case("apply_map", "2×2×5", _draw_apply_map, batched=("map", "x")),
    _case("one token", (2, 1, 1, 1, 2, 1), compiled_offline=BFLOAT16),
    _case("primes, head size 6", (1, 3, 37, 3, 6, 7)),
    _case("sizes that 16 does not divide", (2, 3, 19, 2, 12, 24)),
    _case("one past a tile", (1, 2, 161, 1, 8, 72)),
    _case("plain softmax, odd head size", (1, 2, 19, 2, 5, 8), changes=BARE),
    _case("fixed beta", (9, 2, 19, 1, 8, 8), changes={"beta": 1.5, "rope_base": 100.0}),
    _case("tanh", (1, 2, 19, 2, 8, 8), changes={"activation": "tanh", "beta": 1.0}, compiled_offline=BFLOAT16),
    _case("tanh of small scores", (1, 2, 5, 1, 4, 8), changes={"activation": "tanh", "beta": 1.0, "scale": 1e-3}),
    _case("ReLU", (1, 2, 19, 2, 8, 8), changes={"activation": "relu", "beta": 1.0}),
    _case("ReLU last", (1, 2, 19, 2, 8, 8), "attention_map", changes=RELU_LAST),
    _case("logits of ±1e4", (1, 2, 19, 2, 8, 8), shared_logit=1e4),
    _case("logits of ±1e4, none one-hot", (1, 2, 19, 2, 8, 8), shared_logit=1e4, changes={"bias": None, "rope": False}),
    _case("zeros", (1, 2, 19, 2, 8, 8), size=0.0, changes={"bias": None}),
    _case("MAFormer, width 64", (2, 20, 150, 3, 16, 64), gpu_only=True, compiled_offline=FLOAT32),
    *(
        _case("MAFormer, width 128", (2, 20, 150, 3, 32, 128), operator, batched=True, gpu_only=True)
        for operator in _TENSORS
    ),
    _case("MAFormer, width 256", (2, 20, 150, 3, 64, 256), gpu_only=True, compiled_offline=BFLOAT16),
    _case("MAFormer, 20 joints", (2, 8, 120, 3, 64, 128), gpu_only=True, compiled_offline=BFLOAT16),
    _case("MAFormer, 33 joints", (2, 8, 198, 3, 32, 64), gpu_only=True),
    _case("90 tokens", (2, 4, 90, 1, 32, 64), gpu_only=True, compiled_offline=BFLOAT16),
    _case("60 tokens", (2, 4, 60, 3, 32, 64), gpu_only=True, compiled_offline=(*BFLOAT16, *FLOAT32)),
    _case("4,096 tokens", (1, 2, 4096, 1, 16, 16), gpu_only=True),
]
