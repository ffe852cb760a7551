"""The [model] and [input] tables of UCFFormer's recipes. docs/ucfformer.md describes each key."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from fastfusion.data.sampling.frame_cache import DEFAULT_GIGABYTES
from fastfusion.data.sampling.settings import MultimodalSampling
from fastfusion.errors import InputError
from fastfusion.models.backbones.resnet import Architecture
from fastfusion.models.registry import NoSettings, skeleton_model
from fastfusion.nn.ftmt import Fusion
from fastfusion.settings import Count, Idle, NonNegative, Settings, Widths

BACKBONES = ("stgcn", "maformer")
BACKBONE_KEYS = ("widths", "keep_joints", "bones_and_motion")
MAFORMER_KEYS = ("directions", "pose_widths")


@dataclass(frozen=True)
class SkeletonBackbone(Settings):
    """`BACKBONES` read `BACKBONE_KEYS`. Any other registered model has its own keys under `options`."""

    architecture: str = "stgcn"
    widths: Widths = (64, 64, 64, 64, 128, 128, 128, 256, 256, 256)
    keep_joints: bool = True
    bones_and_motion: bool = False
    directions: bool = False
    pose_widths: tuple[Count, ...] = ()
    frozen: bool = False
    options: Any = field(default_factory=NoSettings)

    @classmethod
    def field_types(cls, table: Mapping[str, Any]) -> dict[str, Any]:
        name = str(table.get("architecture", cls.architecture)).lower()
        model = None if name in BACKBONES else skeleton_model(name, "model.skeleton.architecture", BACKBONES)
        return {"architecture": Literal[name], "options": model.settings if model else NoSettings}

    def idle_keys(self) -> Iterator[Idle]:
        for key in () if self.architecture in BACKBONES else BACKBONE_KEYS:
            yield Idle(key, f"on {self.architecture}, whose keys are under 'options'", ("architecture",))
        for key in () if self.architecture == "maformer" else MAFORMER_KEYS:
            yield Idle(key, 'unless architecture is "maformer"', ("architecture",))
        if not self.bones_and_motion:
            yield Idle("directions", "without bones_and_motion", ("bones_and_motion",))


@dataclass(frozen=True)
class InertialBackbone(Settings):
    architecture: Literal["deepconvlstm", "signalnet"] = "deepconvlstm"
    filters: Count = 64
    hidden: Count = 128
    classic: bool = False
    frozen: bool = False

    def idle_keys(self) -> Iterator[Idle]:
        if self.architecture != "deepconvlstm":
            yield Idle("classic", 'unless architecture is "deepconvlstm"', ("architecture",))


@dataclass(frozen=True)
class VideoBackbone(Settings):
    architecture: Architecture = "resnet50"
    temporal_shift: bool = False
    weights: str = "imagenet"
    frozen: bool = False


@dataclass(frozen=True)
class ModelSettings(Settings):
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
        super().__post_init__()
        if self.dim % self.heads:
            raise InputError(f"'heads' must divide 'dim', but {self.heads} does not divide {self.dim}")

    def idle_keys(self) -> Iterator[Idle]:
        if self.fusion == "none":
            yield Idle("layers", 'while fusion is "none"', ("fusion",))
        if not self.mcanet:
            yield Idle("contrastive_weight", "without MCANet", ("mcanet",))


@dataclass(frozen=True)
class InputSettings(MultimodalSampling):
    cover_clips: bool = False
    limit_augmentation: bool = False
    withhold_revealing: bool = True
    cache_gigabytes: NonNegative = DEFAULT_GIGABYTES
