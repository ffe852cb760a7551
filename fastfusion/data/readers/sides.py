"""A split that users give themselves, in folder names or in a manifest's column."""

import dataclasses

from fastfusion.data.catalogue import Entry
from fastfusion.errors import InputError

SIDE_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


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
