"""Instructions that move a thread's data between registers, shared memory and global memory."""

from typing import NamedTuple

import numpy as np

from tests.ptx.emulator.faults import Unsupported
from tests.ptx.emulator.numbers import UNSIGNED
from tests.ptx.emulator.syntax import Instruction
from tests.ptx.emulator.table import carries_out

_SPACES_AND_HINTS = r"global|shared(::cta)?|v2|v4|nc|ca|cg|L[12]::\w+"


@carries_out("prefetch", "createpolicy", "fence", modifiers=".*")
def hint(threads, instruction, *operands):
    """A prefetch may name any address, and the emulator has no caches to fence."""


def _access(threads, instruction, address, width, written=None):
    shared = "global" not in instruction.modifiers
    memory = threads.shared_memory if shared else threads.global_memory
    addresses = threads.active(threads.address(address, shared))
    return memory.access(instruction, addresses, width, threads.active(threads.warps), written)


def _listed(registers):
    return registers if isinstance(registers, list) else [registers]


@carries_out("ld", modifiers=f"param|{_SPACES_AND_HINTS}")
def load(threads, instruction, registers, address, policy=None):
    (type,), registers = instruction.types, _listed(registers)
    if "param" in instruction.modifiers:
        values = np.array([[[threads.parameters[address.base] >> 8 * address.offset]]], np.uint64)
        values = values.astype(UNSIGNED[type.bits])
    else:
        data = _access(threads, instruction, address, len(registers) * type.bits // 8)
        values = threads.spread(data.view(UNSIGNED[type.bits]))
    for index, register in enumerate(registers):
        threads.set_bits(register, np.ascontiguousarray(values[..., index]), type.signed)


@carries_out("st", modifiers=_SPACES_AND_HINTS)
def store(threads, instruction, address, registers, policy=None):
    values = [threads.active(threads.bits(register, instruction.types[0].bits)) for register in _listed(registers)]
    data = np.stack(values, axis=1).view(np.uint8)
    _access(threads, instruction, address, data.shape[1], data)


@carries_out("atom", "red", modifiers="global|add|gpu|relaxed")
def add_atomically(threads, instruction, *operands):
    (type,), (*results, address, value) = instruction.types, operands
    addresses, warps = threads.active(threads.address(address, shared=False)), threads.active(threads.warps)
    values = threads.active(threads.read(value, type))
    before = np.empty_like(values)
    for thread in range(len(values)):
        one = slice(thread, thread + 1)
        place = (instruction, addresses[one], type.bits // 8, warps[one])
        before[one] = threads.global_memory.access(*place).view(values.dtype)[0]
        threads.global_memory.access(*place, (before[one] + values[one])[None].view(np.uint8))
    for result in results:  # `red` has none
        threads.write(result, type, threads.spread(before))


class _Copy(NamedTuple):
    """One `cp.async` on its way. The arrays have a row for each thread that asked for it."""

    instruction: Instruction
    threads: np.ndarray
    groups: np.ndarray
    targets: np.ndarray
    data: np.ndarray

    def of(self, rows):
        return _Copy(self.instruction, *(array[rows] for array in self[1:]))

    def store(self, threads, data):
        warps = threads.warps.ravel()[self.threads]
        threads.shared_memory.access(self.instruction, self.targets, data.shape[1], warps, data)


@carries_out("cp", modifiers=f"async|commit_group|wait_group|{_SPACES_AND_HINTS}")
def copy_asynchronously(threads, instruction, *operands):
    """The target holds NaN until the thread waits for it, so a missing wait shows in the result."""
    if "commit_group" in instruction.modifiers:
        threads.committed = threads.committed + (1 if threads.lanes is None else threads.lanes)
    elif "wait_group" in instruction.modifiers:
        _wait(threads, int(operands[0], 0))
    else:
        _start_copy(threads, instruction, *operands)


def _start_copy(threads, instruction, target, source, size, source_size=None, policy=None):
    width, sizes = int(size, 0), threads.active(threads.bits(source_size or size, 32))
    if (sizes % width).any():
        raise Unsupported("a copy of part of its bytes")
    data, reads = np.zeros((len(sizes), width), np.uint8), sizes > 0
    sources, warps = threads.active(threads.address(source, shared=False)), threads.active(threads.warps)
    data[reads] = threads.global_memory.access(instruction, sources[reads], width, warps[reads])
    who = threads.active(np.arange(threads.warps.size).reshape(threads.shape))
    targets = threads.active(threads.address(target, shared=True))
    threads.copies.append(copy := _Copy(instruction, who, threads.active(threads.committed), targets, data))
    copy.store(threads, np.full_like(data, 0xFF))


def _wait(threads, groups_left):
    finished = threads.committed - groups_left
    finished = (finished if threads.lanes is None else finished * threads.lanes).ravel()
    copies, threads.copies = threads.copies, []
    for copy in copies:
        lands = copy.groups < finished[copy.threads]
        if lands.any():
            copy.of(lands).store(threads, copy.data[lands])
        if not lands.all():
            threads.copies.append(copy.of(~lands))
