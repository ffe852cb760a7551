"""ResNet (He et al., CVPR 2016) on each frame of a video, with timm's ImageNet weights (Wightman, Touvron and Jégou,
"ResNet strikes back", 2021) and optional temporal shift (Lin, Gan and Han, ICCV 2019)."""

from pathlib import Path
from typing import Any, Literal, get_args

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastfusion import ops
from fastfusion.errors import InputError
from fastfusion.nn import ConvNormAct
from fastfusion.nn._twice import twice
from fastfusion.ops._checks import check_tensor
from fastfusion.settings import check_choice

Architecture = Literal["resnet18", "resnet34", "resnet50", "resnet101"]
PRETRAINED_TAG = "a1_in1k"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


class Block(nn.Module):
    """One of timm's residual blocks, with each batch norm fused with its ReLU and the last also with the addition."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        numbers = (1, 2, 3) if hasattr(block, "conv3") else (1, 2)
        self.branch = nn.ModuleList(_adopt(getattr(block, f"conv{n}"), getattr(block, f"bn{n}"), 0.0) for n in numbers)
        self.shortcut = None if block.downsample is None else _adopt(block.downsample[0], block.downsample[1], 1.0)

    def forward(self, x: Tensor, shifted: Tensor, weight: Tensor | None) -> Tensor:
        return self.twice(x, shifted, weight)[0]

    def twice(self, x: Tensor, shifted: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output, for the next block's residual and for its branch."""
        *leading, last = self.branch
        for layer in leading:
            shifted = layer(shifted, sample_weight=weight)
        residual = x if self.shortcut is None else self.shortcut(x, sample_weight=weight)
        return twice(last, shifted, residual, sample_weight=weight)


class ResNet(nn.Module):
    """From RGB frames [B,T,3,H,W] with values in [0, 1] to [B,T,out_features]. Needs the `video` extra.

    Args:
        temporal_shift: shift channels between neighbouring steps in front of each block's first convolution.
        weights: "imagenet" downloads timm's on first use; "random"; or the path of a state dict in timm's or
            torchvision's naming, as .safetensors or saved by `torch.save`.
    """

    takes_mask = True
    mean: Tensor
    deviation: Tensor

    def __init__(
        self, architecture: Architecture = "resnet50", *, temporal_shift: bool = False, weights: str | Path = "imagenet"
    ) -> None:
        super().__init__()
        source = _timm_model(architecture, weights)
        self.temporal_shift, self.out_features = temporal_shift, source.num_features
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN)[:, None, None])
        self.register_buffer("deviation", torch.tensor(IMAGENET_DEVIATION)[:, None, None])
        self.stem = _adopt(source.conv1, source.bn1, 0.0)
        stages = (source.layer1, source.layer2, source.layer3, source.layer4)
        self.blocks = nn.ModuleList(Block(block) for stage in stages for block in stage)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` [B,T] keeps the frames where it is False out of the batch statistics."""
        check_tensor("x", x, ("B", "T", 3, "H", "W"))
        clips = (-1, x.shape[1])
        weight = None if mask is None else mask.flatten().float()
        x = (x.flatten(0, 1) - self.mean) / self.deviation
        x = shifted = F.max_pool2d(self.stem(x, sample_weight=weight), 3, 2, 1)
        for block in self.blocks:
            if self.temporal_shift:
                shifted = ops.temporal_shift(shifted.unflatten(0, clips)).flatten(0, 1)
            x, shifted = twice(block, x, shifted, weight)
        return x.mean((2, 3)).unflatten(0, clips)


def _adopt(conv: Any, norm: nn.BatchNorm2d, negative_slope: float) -> ConvNormAct:
    layer = ConvNormAct(
        conv.in_channels, conv.out_channels, conv.kernel_size, negative_slope, stride=conv.stride, bias=False
    )
    layer.load_state_dict(conv.state_dict(prefix="conv.") | norm.state_dict(prefix="norm."))
    return layer


def _timm_model(architecture: str, weights: str | Path) -> Any:
    check_choice("architecture", architecture, get_args(Architecture))
    try:
        import timm
    except ImportError as error:
        raise InputError(
            f"the video backbone needs timm ({error}): install fastfusion with its 'video' extra"
        ) from error
    name = f"{architecture}.{PRETRAINED_TAG}"
    if weights != "imagenet":
        model = timm.create_model(name, num_classes=0)
        if weights != "random":
            _load_file(model, Path(weights).expanduser(), architecture)
        return model
    try:
        return timm.create_model(name, pretrained=True, num_classes=0)
    except Exception as error:  # the hub's client and its HTTP library share no base class
        raise InputError(
            f"the ImageNet weights timm/{name} could not be fetched ({type(error).__name__}); give a weights file or "
            '"random" instead (in a recipe: model.rgb.weights)'
        ) from error


def _load_file(model: nn.Module, path: Path, architecture: str) -> None:
    if not path.is_file():
        raise InputError(f'{path}: no such weights file; the other choices are "imagenet" and "random"')
    try:
        is_safetensors = path.suffix.lower() == ".safetensors"
        state = safetensors.torch.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
        model.load_state_dict({name: tensor for name, tensor in state.items() if not name.startswith("fc.")})
    except Exception as error:  # damaged archives and pickles fail in many ways
        raise InputError(f"{path}: is not a state dict of {architecture} ({type(error).__name__})") from error
