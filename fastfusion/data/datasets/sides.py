"""A split that users give themselves, in folder names or in a manifest's column."""

import dataclasses
import re

from fastfusion.data.core.catalogue import Entry
from fastfusion.errors import InputError

_SIDE = re.compile(
    r"(?:(train)(?:ing)?|(test)(?:ing)?|val(?:id|idation)?|dev)(?:[-_ ]?(?:data|set|split|clips))?", re.IGNORECASE
)


def side_named(name: str) -> str | None:
    """Which of "train", "val" and "test" a folder's name or a cell means, if any."""
    match = _SIDE.fullmatch(name.strip())
    return (match[1] or match[2] or "val").lower() if match else None


def describe_sides(origin: object, entries: list[Entry], given_by: str) -> tuple[list[Entry], str | None]:
    """The entries with their final sides, and a sentence about them: None if no clip is set aside."""
    sides = {entry.split for entry in entries}
    if None in sides and len(sides) > 1:
        stray = next(entry for entry in entries if entry.split is None)
        raise InputError(f"{origin}: {stray.name} is in no split, though other clips are")
    if "test" in sides:
        return entries, f"The split is the one in the {given_by}."
    if "val" in sides:
        entries = [dataclasses.replace(entry, split="test") if entry.split == "val" else entry for entry in entries]
        return entries, f"The split is the one in the {given_by}, whose validation clips serve as the test split."
    return entries, None
