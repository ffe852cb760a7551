"""Writes files so that a crash or a full disk never leaves half of one, and reads tensor files without running code."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from fastfusion.errors import InputError

FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports a full disk, or any other failure to write, as one line."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}); what was saved before is intact") from error


def write_atomically(path: Path, content: bytes | str) -> None:
    """Afterwards `path` holds either what it held before or all of `content`."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_atomically(path, json.dumps(value, indent=indent, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: damaged ({error})") from error


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor], details: Mapping[str, Any]) -> None:
    """A safetensors file with the format version, and `details` as JSON, in its header."""
    # Copies, because safetensors refuses tensors that share memory or are channels-last.
    plain = {
        name: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()
    }
    header = {"format_version": str(FORMAT_VERSION), "details": json.dumps(details)}
    write_atomically(path, safetensors.torch.save(plain, header))


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = file.metadata() or {}
            if "format_version" not in header:
                raise InputError(f"{path}: not written by fastfusion (it has no format version)")
            if int(header["format_version"]) > FORMAT_VERSION:
                raise InputError(
                    f"{path}: has format version {header['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}; upgrade fastfusion"
                )
            return {name: file.get_tensor(name) for name in file.keys()}, json.loads(header["details"])  # noqa: SIM118
    except InputError:
        raise
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise InputError(f"{path}: damaged or unreadable ({error})") from error
