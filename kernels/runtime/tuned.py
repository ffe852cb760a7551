"""The one place where a launch setting that `fastfusion tune` found replaces the shipped one.

The rules that choose settings are cached and call `tuned` only on a miss, so a launch costs the same either way.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from fastfusion.errors import InputError
from fastfusion.kernels.runtime.launch import Gpu
from fastfusion.kernels.runtime.tuned_table import Changes, changes_for

Choices = Mapping[str, tuple[int, ...]]
"""The values that each field of a setting may take. None may change the shape of a buffer that an operator returns."""


class Offer(NamedTuple):
    shipped: dict[str, Any]
    choices: Choices


class Trial(NamedTuple):
    changes: Changes
    offers: dict[str, Offer]  # by site, as the launchers come to them


_path: str | os.PathLike[str] | None = os.environ.get("FASTFUSION_TUNING")
_trial: Trial | None = None  # not per thread: backward passes run in autograd's own
on_change: list[Callable[[], None]] = []
"""Empties whatever remembers a setting."""


def rule(choose: Callable[..., Any]) -> Callable[..., Any]:
    """Caches a function that calls `tuned`."""
    cached = lru_cache(maxsize=4096)(choose)
    on_change.append(cached.cache_clear)
    return cached


_saved = lru_cache(maxsize=None)(changes_for)


def changes_in_use(gpu: Gpu) -> Changes:
    return _saved(Path(_path), gpu) if _path else {}


def tuned(site: str, shipped: dict[str, Any], choices: Choices, gpu: Gpu) -> dict[str, Any]:
    """The setting for `site`, which names a kernel and the calls that the setting was checked for."""
    if _trial is not None:
        _trial.offers[site] = Offer(shipped, choices)
        return shipped | _trial.changes.get(site, {})
    changes = changes_in_use(gpu).get(site, {})
    for field, value in changes.items():
        if value not in choices.get(field, ()):
            raise InputError(f"{_path}: damaged ({field!r} cannot be {value} for {site}); run `fastfusion tune` again")
    return shipped | changes


def _forget() -> None:
    for clear in on_change:
        clear()


def use_table(path: str | os.PathLike[str] | None) -> None:
    """Take launch settings from this table from now on, as FASTFUSION_TUNING does. Captured graphs keep theirs."""
    global _path
    _path = path
    _saved.cache_clear()
    _forget()


@contextmanager
def trying(changes: Changes) -> Iterator[Trial]:
    """Inside, the shipped settings hold with these changes, whatever table is in use."""
    global _trial
    previous, _trial = _trial, Trial(changes, {})
    _forget()
    try:
        yield _trial
    finally:
        _trial = previous
        _forget()
