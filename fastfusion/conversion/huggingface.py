"""Our attention as an implementation that Hugging Face's transformers can be told to use."""

from typing import Any

from torch import Tensor, nn

from fastfusion import ops

NAME = "fastfusion"


def register_with_transformers() -> None:
    """After this, transformers accepts `attn_implementation="fastfusion"`, gpt-oss's sinks included."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attention)
    # The additive mask says everything. Under the others, a model that bypasses the interface would go wrong silently.
    AttentionMaskInterface.register(NAME, AttentionMaskInterface()["eager"])


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """[B,H,L,D] to [B,L,H,D], as the model's own eager function."""
    for name, given in others.items():
        if given if name in ("softcap", "output_attentions") else isinstance(given, Tensor) and given.ndim > 2:
            raise ValueError(f'fastfusion\'s attention does not take {name}; use attn_implementation="eager"')
    bias = attention_mask
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias
    if s_aux is None:
        grouped = key.shape[1] != query.shape[1]
        out = ops.scaled_dot_product_attention(query, key, value, bias, dropout, scale=scaling, enable_gqa=grouped)
    else:
        out = ops.beta_attention(
            query, key, value, sinks=s_aux, rope=False, scale=scaling, bias=bias, dropout_p=dropout
        )
    return out.transpose(1, 2).contiguous(), None
