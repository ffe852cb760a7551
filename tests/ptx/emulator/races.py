"""Finds two accesses to one address, at least one of them a write, that nothing puts in order.

Programs are never in order, and the warps of a program only across a barrier. So a race is found by reasoning, and not
by the luck of a schedule.
"""

from typing import NamedTuple

import numpy as np

from tests.ptx.emulator.faults import Race
from tests.ptx.emulator.numbers import UNSIGNED
from tests.ptx.emulator.syntax import Instruction

_NOBODY, _ATOMICS = -1, -2


class Access(NamedTuple):
    """What one instruction did to one buffer. The arrays have a row for each thread that took part."""

    instruction: Instruction
    width: int
    offsets: np.ndarray
    warps: np.ndarray  # numbered through the whole launch
    written: np.ndarray | None = None  # [threads, width] bytes

    def of(self, rows):
        written = None if self.written is None else self.written[rows]
        return self._replace(offsets=self.offsets[rows], warps=self.warps[rows], written=written)


def check_programs(accesses, size, warps_per_program):
    _check(accesses, size, "program", warps_per_program)


def check_warps(accesses, size):
    """`accesses` lie between two barriers."""
    _check(accesses, size, "warp", 1)


def _lands(write):
    """Of a warp's lanes that store to one address, one counts. Their copies of a sum may differ in the last bit."""
    _, last = np.unique(np.stack([write.warps, write.offsets])[:, ::-1], axis=1, return_index=True)
    return np.isin(np.arange(len(write.warps))[::-1], last)


def _check(accesses, size, party, warps_per_party):
    writes = [access for access in accesses if access.written is not None]
    if not writes:
        return
    grain = min(8, *(access.width for access in accesses))

    def cells(access):
        return access.offsets[:, None] // grain + np.arange(access.width // grain)

    def parties(access):
        return _ATOMICS if access.instruction.opcode in ("atom", "red") else access.warps[:, None] // warps_per_party

    writers, values = np.full(size // grain, _NOBODY, np.int32), np.empty(size // grain, UNSIGNED[8 * grain])
    for write in writes:
        at = cells(write)
        writers[at], values[at] = parties(write), write.written.view(values.dtype)
    for access in accesses:
        at = cells(access)
        clashes = (writers[at] != _NOBODY) & (writers[at] != parties(access))
        if access.written is not None and party == "warp":  # Triton has each warp that holds a value store it
            clashes &= values[at] != access.written.view(values.dtype)
            if clashes.any():
                clashes &= _lands(access)[:, None]
        if clashes.any():
            cell = at[clashes][0]
            other = next(w for w in writes if ((cells(w) == cell) & (parties(w) == writers[cell])).any())
            raise Race(f"one {party} runs\n  {access.instruction}\nwhere another writes, in\n  {other.instruction}")
