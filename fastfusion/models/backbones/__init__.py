"""Networks that turn one modality into a vector for each step. `UCFFormer` also takes any module that does so."""

from fastfusion.models.backbones.deepconvlstm import DeepConvLSTM
from fastfusion.models.backbones.maformer import MAFormerBackbone
from fastfusion.models.backbones.resnet import ResNet
from fastfusion.models.backbones.signalnet import SignalNet
from fastfusion.models.backbones.stgcn import STGCN

__all__ = ["STGCN", "DeepConvLSTM", "MAFormerBackbone", "ResNet", "SignalNet"]
