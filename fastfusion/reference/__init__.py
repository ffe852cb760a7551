"""Every function of `ops` in plain PyTorch, written to be read beside the papers."""

from fastfusion.reference.align_modalities import align_modalities
from fastfusion.reference.axis_attention import axis_attention, axis_attention_packed
from fastfusion.reference.beta_attention import beta_attention, beta_attention_packed
from fastfusion.reference.contrastive_loss import contrastive_loss

__all__ = [
    "align_modalities",
    "axis_attention",
    "axis_attention_packed",
    "beta_attention",
    "beta_attention_packed",
    "contrastive_loss",
]
