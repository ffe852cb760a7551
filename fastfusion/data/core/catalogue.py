"""What a dataset's reader returns: a list of clips that have not been read yet."""

import dataclasses
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.recording import RawClip
from fastfusion.errors import InputError


class DamagedDatasetError(InputError):
    """Damage that skipping one clip cannot get around."""


Whole = Callable[[Collection[str]], tuple[RawClip, dict[str, tuple[int, int]]]]
"""Reads these modalities of a long recording, and gives by name the frames of its clips in the first of them."""


@dataclass(frozen=True, slots=True)
class Entry:
    """One clip. `read` is given the modalities that are wanted, of those in `modalities`.

    The clips that are cut from one long recording have the same object as their `whole`.
    """

    name: str
    label: str
    modalities: Collection[str]
    read: Callable[[Collection[str]], RawClip]
    subject: str | None = None
    recording: str | None = None
    split: str | None = None
    possible_subject: str = ""
    whole: Whole | None = None

    def refused(self, message: str) -> "Entry":
        """One that is reported with the damaged clips, and can be skipped as they can."""

        def read(_modalities: Collection[str]) -> RawClip:
            raise InputError(message)

        return dataclasses.replace(self, read=read)


@dataclass
class Catalogue:
    """
    Attributes:
        classes: in label order. By default the entries' labels, sorted.
        split_rule: how the entries were split. None if they were not.
        format: for benchmarks, whose format is known. Otherwise it is inferred from the clips.
        persons: how many to keep by default, where the format is inferred.
        skips_empty: whether clips with no body are expected, rather than damaged.
        parallel: whether reading releases the GIL, and may be done from several threads.
        expected_counts: the training and test clips of the published benchmark.
        dependencies: files that were used but may lie outside the dataset's folder.
    """

    kind: str
    entries: list[Entry]
    classes: Collection[str] = ()
    split_rule: str | None = None
    format: ClipFormat | None = None
    persons: int | None = None
    skips_empty: bool = False
    parallel: bool = False
    expected_counts: tuple[int, int] | None = None
    dependencies: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def natural_order(text: str) -> list[str | int]:
    """A sort key that puts "2" before "10"."""
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"([0-9]{1,18})", text))]


def choose_split(origin: object, asked: str | None, names: Collection[str] = ()) -> str:
    """The split that was asked for, or the first."""
    if asked is not None and asked not in names:
        offered = f"it has {', '.join(names)}" if names else "it has no named splits"
        raise InputError(f"{origin}: there is no split {asked!r}; {offered}")
    return next(iter(names), "") if asked is None else asked
