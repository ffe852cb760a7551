"""How clips are turned into batches. Importing this needs no PyTorch."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from fastfusion.data import _native
from fastfusion.data.core.options import check_choice, check_range
from fastfusion.errors import InputError

Stream = Literal["joint", "bone", "motion", "bone_motion"]
# The extension's enums list these in the same order.
FrameSampling = Literal["bins", "crop", "random"]
RotationAxes = Literal["xyz", "yx", "y"]
Normalisation = Literal["centre", "range"]

STREAMS: tuple[Stream, ...] = get_args(Stream)
MAX_TRIM = 0.4
MAX_WINDOW = 1024


@dataclass(frozen=True)
class Sampling:
    """How `SkeletonSampler` turns a clip into `frames` frames. docs/sampling.md gives the arithmetic."""

    frames: int = 48
    stream: Stream = "joint"
    frame_sampling: FrameSampling = "bins"
    rotation: float = 0.3
    rotation_axes: RotationAxes = "xyz"
    normalise: Normalisation = "centre"
    mirror: float = 0.0
    scale: float = 0.0
    noise: float = 0.0
    part_dropout: float = 0.0
    trim: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        check_choice("stream", self.stream, STREAMS)
        check_choice("frame_sampling", self.frame_sampling, get_args(FrameSampling))
        check_choice("rotation_axes", self.rotation_axes, get_args(RotationAxes))
        check_choice("normalise", self.normalise, get_args(Normalisation))
        check_range("frames", self.frames, 1, _native.MAX_RANDOM_FRAMES, whole=True)
        check_range("rotation (in radians)", self.rotation, 0, 3.1416)
        check_range("noise", self.noise, 0)
        check_range("trim", self.trim, 0, MAX_TRIM)
        for name in ("mirror", "scale", "part_dropout"):
            check_range(name, getattr(self, name), 0, 1)


@dataclass(frozen=True)
class SkeletonWindows(Sampling):
    """`window` frames, `stride` apart, around each step, with the stream and the augmentations of `Sampling`."""

    window: int = 15
    stride: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_window("skeleton", self.window, self.stride)
        if (self.frames, self.frame_sampling) != (Sampling.frames, Sampling.frame_sampling):
            raise InputError("frames and frame_sampling do not apply to a skeleton's windows; set window and stride")
        if self.trim:
            raise InputError("the modalities are trimmed together; set trim beside steps, not for the skeleton")


@dataclass(frozen=True)
class InertialWindows:
    """`window` samples, `stride` apart, around each step, with the augmentations of `InertialSampler`."""

    window: int = 100
    stride: int = 1
    rotation: float = 0.0
    scale: float = 0.0
    noise: float = 0.0

    def __post_init__(self) -> None:
        _check_window("inertial", self.window, self.stride)
        check_range("the inertial rotation (in radians)", self.rotation, 0, 3.1416)
        check_range("the inertial scale", self.scale, 0, 1)
        check_range("the inertial noise", self.noise, 0)


@dataclass(frozen=True)
class VideoSampling:
    """Attributes:
    size: the side of the crop, which is cut from a square 8/7 as large: at random in training, else in the middle.
    choices: frames kept for each step, among which training picks. Odd, so that one lies at the step's centre.
    flip: the probability of mirroring a clip in training.
    """

    size: int = 224
    choices: int = 3
    flip: float = 0.0

    def __post_init__(self) -> None:
        check_range("the video's size", self.size, 32, 1024, whole=True)
        check_range("the video's flip", self.flip, 0, 1)
        if self.choices not in range(1, 32, 2):
            raise InputError(f"the video's choices must be an odd number from 1 to 31, not {self.choices}")

    @property
    def side(self) -> int:
        return round(self.size * 8 / 7)


@dataclass(frozen=True)
class MultimodalSampling:
    """Attributes:
    dropout: in training, each modality's chance of being dropped from a clip. One always stays.
    trim: in training, each end of the span that the steps cover moves in or out by up to this share of the clip.
    """

    steps: int = 8
    dropout: float = 0.0
    trim: float = 0.0
    skeleton: SkeletonWindows = field(default_factory=SkeletonWindows)
    inertial: InertialWindows = field(default_factory=InertialWindows)
    rgb: VideoSampling = field(default_factory=VideoSampling)

    def __post_init__(self) -> None:
        check_range("steps", self.steps, 1, 256, whole=True)
        check_range("the modality dropout", self.dropout, 0, 1)
        check_range("trim", self.trim, 0, MAX_TRIM)


def _check_window(modality: str, window: int, stride: int) -> None:
    check_range(f"the {modality} window", window, 1, MAX_WINDOW, whole=True)
    check_range(f"the {modality} stride", stride, 1, MAX_WINDOW, whole=True)
