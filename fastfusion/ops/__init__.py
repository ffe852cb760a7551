"""The operators. Each checks its arguments, then runs its kernels or its reference (see `use_backend`)."""

from fastfusion.ops import fusions  # noqa: F401  (fills its rows of the table)
from fastfusion.ops.add_layer_norm import add_layer_norm
from fastfusion.ops.align_modalities import align_modalities
from fastfusion.ops.axis_attention import axis_attention, axis_attention_packed
from fastfusion.ops.batch_norm_act import batch_norm_act, bias_act
from fastfusion.ops.beta_attention import beta_attention, beta_attention_packed
from fastfusion.ops.contrastive_loss import contrastive_loss
from fastfusion.ops.csa import csa, mag
from fastfusion.ops.linear_act import linear_act
from fastfusion.ops.pooled_attention import apply_map, attention_map, pooled_attention, pooled_attention_packed
from fastfusion.ops.scaled_dot_product_attention import (
    scaled_dot_product_attention,
    scaled_dot_product_attention_packed,
)
from fastfusion.ops.temporal_shift import temporal_shift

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
