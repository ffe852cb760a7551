"""Readers for skeleton and inertial data, and samplers that turn it into batches."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if not find_spec("fastfusion.data._native"):
    raise ImportError("fastfusion's extension is not built for this Python: run `python setup.py build_ext --inplace`")

from fastfusion.data.core.catalogue import Catalogue, Entry
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.options import MODALITIES, LoadOptions
from fastfusion.data.core.recording import NoBodyError, RawClip, Recording
from fastfusion.data.core.sources import Source, Video
from fastfusion.data.core.store import ClipStore
from fastfusion.data.datasets.kind import DatasetKind, Place
from fastfusion.data.formats.format import FileFormat, Hints
from fastfusion.data.formats.registry import modality_of
from fastfusion.data.formats.signals import Signal
from fastfusion.data.loading.cache import cache_folder
from fastfusion.data.loading.dataset import Clips, Dataset
from fastfusion.data.loading.load import load
from fastfusion.data.loading.single import from_clips, read_clips, read_recording, read_skeleton
from fastfusion.data.loading.synthetic import synthetic, write_synthetic
from fastfusion.data.sampling.settings import STREAMS, MultimodalSampling, Sampling

if TYPE_CHECKING:
    from fastfusion.data.sampling.inertial import InertialSampler
    from fastfusion.data.sampling.multimodal import MultimodalSampler
    from fastfusion.data.sampling.native import uniform, window_times
    from fastfusion.data.sampling.skeleton import SkeletonSampler

__all__ = [
    "MODALITIES",
    "STREAMS",
    "Catalogue",
    "ClipFormat",
    "ClipStore",
    "Clips",
    "Dataset",
    "DatasetKind",
    "Entry",
    "FileFormat",
    "Hints",
    "InertialSampler",
    "LoadOptions",
    "MultimodalSampler",
    "MultimodalSampling",
    "NoBodyError",
    "Place",
    "RawClip",
    "Recording",
    "Sampling",
    "Signal",
    "SkeletonSampler",
    "Source",
    "Video",
    "cache_folder",
    "from_clips",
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
    "InertialSampler": "sampling.inertial",
    "MultimodalSampler": "sampling.multimodal",
    "SkeletonSampler": "sampling.skeleton",
    "uniform": "sampling.native",
    "window_times": "sampling.native",
}


def __getattr__(name: str) -> Any:
    if name not in _SAMPLING:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_SAMPLING[name]}"), name)
