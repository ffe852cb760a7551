"""What other installed packages add through entry points: file formats, kinds of dataset and skeleton models.

Only an installed package can name code to import. A recipe or a run's files give at most an entry point's name.
"""

import functools
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from fastfusion.errors import InputError


@functools.cache
def installed(group: str) -> dict[str, metadata.EntryPoint]:
    """The entry points of a group such as "fastfusion.formats", in the order of their names. Imports nothing."""
    found: dict[str, metadata.EntryPoint] = {}
    for entry in metadata.entry_points(group=group):
        if (other := found.setdefault(entry.name, entry)).value != entry.value:
            raise InputError(f"{describe(other)} and {describe(entry)} have one name; uninstall one of the packages")
    return dict(sorted(found.items()))


def load(entry: metadata.EntryPoint, expected: Any = object) -> Any:
    """Imports the object that an entry point names, which must be an instance of `expected`."""
    try:
        loaded = entry.load()
    except Exception as error:  # another package's import can fail in any way
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise InputError(f"{describe(entry)} cannot be loaded ({cause}); mend or uninstall the package") from error
    if not isinstance(loaded, expected):
        raise InputError(f"{describe(entry)} must be a {expected.__name__}, not a {type(loaded).__name__}")
    return loaded


def load_all(group: str, expected: type) -> list[Any]:
    return [load(entry, expected) for entry in installed(group).values()]


def code_of(entry: metadata.EntryPoint) -> list[Path]:
    """The folders of the package, or the lone module, that an entry point lies in."""
    load(entry)
    top = sys.modules[entry.module.partition(".")[0]]
    return [path for path in map(Path, getattr(top, "__path__", [top.__file__])) if path.exists()]


def describe(entry: metadata.EntryPoint) -> str:
    package = f" of the package {entry.dist.name}" if entry.dist else ""
    return f"the {entry.group} plug-in {entry.name} ({entry.value}){package}"
