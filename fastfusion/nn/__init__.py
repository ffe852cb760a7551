"""Drop-in modules. They own the parameters and call `ops`."""

from fastfusion.nn.axis_attention import AxisAttention
from fastfusion.nn.beta_attention import BetaAttention
from fastfusion.nn.mcanet import MCANet

__all__ = [
    "AxisAttention",
    "BetaAttention",
    "MCANet",
]
