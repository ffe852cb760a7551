"""Drop-in modules. They own the parameters and call `ops`."""

from fastfusion.nn.axis_attention import AxisAttention
from fastfusion.nn.batch_norm_act import BatchNormAct, ConvNormAct, fold_batch_norms
from fastfusion.nn.beta_attention import BetaAttention
from fastfusion.nn.csa import CSA, MAG
from fastfusion.nn.ftmt import FTMT
from fastfusion.nn.maa import MAA
from fastfusion.nn.mcanet import MCANet
from fastfusion.nn.multihead_attention import MultiheadAttention
from fastfusion.nn.stacked import AddLayerNorm, LinearAct

__all__ = [
    "CSA",
    "FTMT",
    "MAA",
    "MAG",
    "AddLayerNorm",
    "AxisAttention",
    "BatchNormAct",
    "BetaAttention",
    "ConvNormAct",
    "LinearAct",
    "MCANet",
    "MultiheadAttention",
    "fold_batch_norms",
]
