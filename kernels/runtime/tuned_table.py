"""The file that `fastfusion tune` writes: for each GPU and software, the settings that differ from the shipped ones."""

import hashlib
import json
import warnings
from importlib.metadata import version
from pathlib import Path

from fastfusion.errors import InputError
from fastfusion.files import blaming
from fastfusion.kernels.runtime.launch import Gpu

FORMAT_VERSION = 1
MOST_BYTES = 2**24

Changes = dict[str, dict[str, int]]
"""By site, the fields of its setting that differ."""


def platform(gpu: Gpu) -> str:
    """What a setting was checked on. Another compiler, or other kernels, may get it wrong."""
    sources = "".join(path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    kernels = hashlib.sha256(sources.encode()).hexdigest()[:12]
    return f"{gpu.name}, {gpu.multiprocessors} multiprocessors, Triton {version('triton')}, kernels {kernels}"


def _is_nested(value: object, depth: int) -> bool:
    if depth == 0:
        return type(value) is int
    return isinstance(value, dict) and all(_is_nested(inner, depth - 1) for inner in value.values())


def read_table(path: Path) -> dict[str, Changes]:
    """The changes for each platform."""
    with blaming(path, ValueError, what="damaged or unreadable"):
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path}: not a tuning table (it is larger than {MOST_BYTES // 2**20} MiB)")
        table = json.loads(path.read_bytes())
    if not isinstance(table, dict) or not table.keys() >= {"format_version", "platforms"}:
        raise InputError(f'{path}: not a tuning table (it needs "format_version" and "platforms")')
    if table["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{path}: has format version {table['format_version']!r}, and this release reads {FORMAT_VERSION}"
        )
    if not _is_nested(table["platforms"], 3):
        raise InputError(f'{path}: damaged ("platforms" must hold whole numbers by platform, site and field)')
    return table["platforms"]


def changes_for(path: Path, gpu: Gpu) -> Changes:
    table, here = read_table(path), platform(gpu)
    if here not in table:
        warnings.warn(f"{path} is not applied: it was not tuned on {here}; run `fastfusion tune` here", stacklevel=2)
    return table.get(here, {})
