"""The [model] and [input] tables of UCFFormer's recipes. docs/ucfformer.md describes each key."""

from dataclasses import dataclass, field
from typing import Literal

from fastfusion.data.sampling.frame_cache import DEFAULT_GIGABYTES
from fastfusion.data.sampling.settings import MultimodalSampling
from fastfusion.errors import InputError
from fastfusion.models.backbones.resnet import Architecture
from fastfusion.nn.ftmt import Fusion
from fastfusion.settings import Count, NonNegative


@dataclass(frozen=True)
class SkeletonBackbone:
    architecture: Literal["stgcn", "maformer"] = "stgcn"
    widths: tuple[Count, ...] = (64, 64, 64, 64, 128, 128, 128, 256, 256, 256)
    keep_joints: bool = True
    bones_and_motion: bool = False
    frozen: bool = False

    def __post_init__(self) -> None:
        if not self.widths:
            raise InputError("'model.skeleton.widths' must list at least one width")


@dataclass(frozen=True)
class InertialBackbone:
    filters: Count = 64
    hidden: Count = 128
    classic: bool = False
    frozen: bool = False


@dataclass(frozen=True)
class VideoBackbone:
    architecture: Architecture = "resnet50"
    temporal_shift: bool = False
    weights: str = "imagenet"
    frozen: bool = False


@dataclass(frozen=True)
class ModelSettings:
    fusion: Fusion = "simultaneous"
    dim: Count = 512
    heads: Count = 8
    layers: Count = 4
    mcanet: bool = True
    modality_heads: bool = False
    contrastive_weight: NonNegative = 0.2
    backbones_from: str | None = None
    skeleton: SkeletonBackbone = field(default_factory=SkeletonBackbone)
    inertial: InertialBackbone = field(default_factory=InertialBackbone)
    rgb: VideoBackbone = field(default_factory=VideoBackbone)

    def __post_init__(self) -> None:
        if self.dim % self.heads:
            raise InputError(f"'model.heads' must divide 'model.dim', but {self.heads} does not divide {self.dim}")


@dataclass(frozen=True)
class InputSettings(MultimodalSampling):
    cover_clips: bool = False
    withhold_revealing: bool = True
    cache_gigabytes: NonNegative = DEFAULT_GIGABYTES
