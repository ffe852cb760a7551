"""The files of weights and checkpoints. They carry the format version, and reading one never runs code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from fastfusion.errors import InputError
from fastfusion.files import blaming, write_atomically

FORMAT_VERSION = 1


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor], details: Mapping[str, Any]) -> None:
    """A safetensors file with the format version, and `details` as JSON, in its header."""
    # Copies, because safetensors refuses tensors that share memory or are channels-last.
    plain = {
        name: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()
    }
    header = {"format_version": str(FORMAT_VERSION), "details": json.dumps(details)}
    write_atomically(path, safetensors.torch.save(plain, header))


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    with (
        blaming(path, ValueError, KeyError, safetensors.SafetensorError, what="damaged or unreadable"),
        safetensors.safe_open(path, framework="pt") as file,
    ):
        header = file.metadata() or {}
        if "format_version" not in header:
            raise InputError(f"{path}: not written by fastfusion (it has no format version)")
        if int(header["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path}: has format version {header['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade fastfusion"
            )
        return {name: file.get_tensor(name) for name in file.keys()}, json.loads(header["details"])  # noqa: SIM118
