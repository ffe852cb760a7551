"""Readers for skeleton and inertial data, and samplers that turn it into batches."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if not find_spec("fastfusion.data._native"):
    raise ImportError("fastfusion's extension is not built for this Python: run `python setup.py build_ext --inplace`")

from fastfusion.data.cache import cache_folder
from fastfusion.data.clip_format import ClipFormat
from fastfusion.data.dataset import Clips, Dataset
from fastfusion.data.loading import load
from fastfusion.data.multimodal import MultimodalSampler, MultimodalSampling
from fastfusion.data.options import MODALITIES, STREAMS, LoadOptions, Sampling
from fastfusion.data.raw_clips import read_clips, read_recording, read_skeleton
from fastfusion.data.recognition import modality_of
from fastfusion.data.recording import NoBodyError
from fastfusion.data.sources import Source, Video
from fastfusion.data.stick_figure import synthetic, write_synthetic
from fastfusion.data.store import ClipStore

if TYPE_CHECKING:
    from fastfusion.data.batching import uniform, window_times
    from fastfusion.data.inertial_sampler import InertialSampler
    from fastfusion.data.skeleton_sampler import SkeletonSampler

__all__ = [
    "MODALITIES",
    "STREAMS",
    "ClipFormat",
    "ClipStore",
    "Clips",
    "Dataset",
    "InertialSampler",
    "LoadOptions",
    "MultimodalSampler",
    "MultimodalSampling",
    "NoBodyError",
    "Sampling",
    "SkeletonSampler",
    "Source",
    "Video",
    "cache_folder",
    "load",
    "modality_of",
    "read_clips",
    "read_recording",
    "read_skeleton",
    "synthetic",
    "uniform",
    "window_times",
    "write_synthetic",
]

# Only these need PyTorch, which takes longer to import than most datasets take to open.
_SAMPLING = {
    "InertialSampler": "inertial_sampler",
    "SkeletonSampler": "skeleton_sampler",
    "uniform": "batching",
    "window_times": "batching",
}


def __getattr__(name: str) -> Any:
    if name not in _SAMPLING:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_SAMPLING[name]}"), name)
