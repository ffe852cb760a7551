"""The operators. Each checks its arguments, then runs the Triton kernels or plain PyTorch (see `use_backend`)."""

from fastfusion.ops.align_modalities import align_modalities
from fastfusion.ops.axis_attention import axis_attention, axis_attention_packed
from fastfusion.ops.beta_attention import beta_attention, beta_attention_packed
from fastfusion.ops.contrastive_loss import contrastive_loss

__all__ = [
    "align_modalities",
    "axis_attention",
    "axis_attention_packed",
    "beta_attention",
    "beta_attention_packed",
    "contrastive_loss",
]
