"""PyTorch's `MultiheadAttention`, which its transformers and torchvision's ViT are built on."""

from typing import Any

import torch
from torch import nn

from fastfusion.conversion.check import noise
from fastfusion.conversion.replacement import Replacement, UnfitError, own_class
from fastfusion.nn import MultiheadAttention
from fastfusion.nn._tools import WHOLE_IN_FX, extended


def replacements(module: nn.Module) -> list[Replacement]:
    if not isinstance(module, nn.MultiheadAttention):
        return []
    kind = own_class(module, nn.MultiheadAttention)
    if module.bias_k is not None or module.add_zero_attn:
        raise UnfitError("uses add_bias_kv or add_zero_attn, for which there is no kernel")

    def probes() -> list[tuple[Any, ...]]:
        query = noise(3, 3, module.embed_dim)  # as many samples as tokens, so that either axis may come first
        keys = (3, 4) if module.batch_first else (4, 3)
        padding = torch.arange(4) > torch.arange(1, 4)[:, None]
        across = (query, noise(*keys, module.kdim), noise(*keys, module.vdim), padding, False)
        within = (query, query, query, None, False, noise(3, 3).detach())
        return [within, across] if module._qkv_same_embed_dim else [across]

    converted = MultiheadAttention if kind is nn.MultiheadAttention else extended(MultiheadAttention, kind)
    return [Replacement(converted, "ops.scaled_dot_product_attention", probes, WHOLE_IN_FX)]
