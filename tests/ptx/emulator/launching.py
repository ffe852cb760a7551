"""Runs one launch: its programs a few at a time, and their threads through branches and barriers."""

from math import prod
from typing import NamedTuple

import numpy as np

from tests.ptx.emulator import arithmetic, transfers, warps  # noqa: F401 (they fill the table)
from tests.ptx.emulator.faults import Fault
from tests.ptx.emulator.table import semantics
from tests.ptx.emulator.threads import WARP, Threads

THREADS_AT_ONCE = 4096  # enough to hide Python's cost for an instruction


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int


def run(kernel, launch, memory, parameters):
    """`parameters` are by name, with the pointers that `memory` gave out."""
    count, step = prod(launch.grid), THREADS_AT_ONCE // launch.threads
    try:
        with np.errstate(all="ignore"):
            for first in range(0, count, step):
                threads = Threads(kernel, launch, np.arange(first, min(first + step, count)), memory, parameters)
                _Scheduler(kernel, threads).run()
        memory.check_programs(launch.threads // WARP)
    except Exception as error:
        error.add_note(f"in {kernel.name}, with grid {launch.grid}")
        raise


class _Scheduler:
    """Threads that a branch has parted wait at their places. The earliest go first, and so catch up with the others."""

    def __init__(self, kernel, threads):
        self.kernel, self.threads = kernel, threads
        self.waiting = {0: np.ones(threads.shape, bool)}

    def run(self):
        while self.waiting:
            ready = [place for place, lanes in self.waiting.items() if self._all_arrived(place, lanes)]
            if not ready:
                raise Fault(f"only some of the threads come to {self.kernel.instructions[min(self.waiting)]}")
            self._advance(min(ready), self.waiting.pop(min(ready)))
        self.threads.lanes = None
        self.threads.barrier()

    def _all_arrived(self, place, lanes):
        instruction = self.kernel.instructions[place]
        if instruction.opcode in ("bra", "ret"):
            return True
        if (together := semantics(instruction.opcode, instruction.modifiers).together) is None:
            return True
        groups = lanes if together == "program" and "warp" not in instruction.modifiers else lanes.reshape(-1, WARP)
        return (groups == groups[:, :1]).all()

    def _wait_at(self, place, lanes):
        instruction = self.kernel.instructions[place]
        if lanes.any() and (instruction.opcode != "ret" or instruction.guard):
            self.waiting[place] = lanes | self.waiting.get(place, False)

    def _advance(self, place, active):
        """Runs the `active` threads until they branch, meet others or have to wait."""
        threads, everyone = self.threads, active.all()
        while place not in self.waiting and (everyone or self._all_arrived(place, active)):
            instruction, lanes = self.kernel.instructions[place], active
            place += 1
            if instruction.guard:
                lanes = active & (threads.bits(instruction.guard, 1) != instruction.negated)
                if not lanes.any():
                    continue
            if instruction.opcode in ("bra", "ret"):
                if instruction.opcode == "bra":
                    self._wait_at(self.kernel.labels[instruction.operands[0]], lanes)
                active = active & ~lanes
                break
            threads.lanes = None if everyone and (lanes is active or lanes.all()) else lanes
            threads.others_live = threads.lanes is not None and bool(self.waiting or instruction.guard)
            try:
                semantics(instruction.opcode, instruction.modifiers).run(threads, instruction, *instruction.operands)
            except Exception as error:
                error.add_note(f"at {instruction}")
                raise
        if active.any():
            self._wait_at(place, active)
