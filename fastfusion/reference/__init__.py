"""Every function of `ops` in plain PyTorch, written to be read beside the papers."""

from fastfusion.reference.add_layer_norm import add_layer_norm
from fastfusion.reference.align_modalities import align_modalities
from fastfusion.reference.axis_attention import axis_attention, axis_attention_packed
from fastfusion.reference.batch_norm_act import batch_norm_act, bias_act
from fastfusion.reference.beta_attention import beta_attention, beta_attention_packed
from fastfusion.reference.contrastive_loss import contrastive_loss
from fastfusion.reference.csa import csa, mag
from fastfusion.reference.linear_act import linear_act
from fastfusion.reference.pooled_attention import apply_map, attention_map, pooled_attention, pooled_attention_packed
from fastfusion.reference.scaled_dot_product_attention import (
    scaled_dot_product_attention,
    scaled_dot_product_attention_packed,
)
from fastfusion.reference.temporal_shift import temporal_shift

__all__ = [
    "add_layer_norm",
    "align_modalities",
    "apply_map",
    "attention_map",
    "axis_attention",
    "axis_attention_packed",
    "batch_norm_act",
    "beta_attention",
    "beta_attention_packed",
    "bias_act",
    "contrastive_loss",
    "csa",
    "linear_act",
    "mag",
    "pooled_attention",
    "pooled_attention_packed",
    "scaled_dot_product_attention",
    "scaled_dot_product_attention_packed",
    "temporal_shift",
]
