"""PyTorch's attention function, on our kernels where they are faster."""

from torch import Tensor
from torch.nn import functional


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with the same arguments and meaning."""
    return functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def scaled_dot_product_attention_packed(
    qkv: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """Self-attention from one projection qkv [...,L,3,H,E] to [...,L,H,E]. The mask broadcasts to [...,H,L,L]."""
    query, key, value = (x.transpose(-3, -2) for x in qkv.unbind(-3))
    return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale).transpose(
        -3, -2
    )
