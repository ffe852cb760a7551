"""The state of some programs' threads, which all take each instruction together."""

import numpy as np

from tests.ptx.emulator.memory import SHARED_BASE, SharedMemory
from tests.ptx.emulator.numbers import UNSIGNED, literal, resize

WARP = 32
# NaN as a float of any width, and far from every tensor as an address.
_UNSET = {bits: np.array([[0x7FFF7FFF7FFF7FFF % (1 << bits)]], dtype) for bits, dtype in UNSIGNED.items()}


class _Widths(dict):
    def __init__(self, declared):
        self._declared = declared

    def __missing__(self, register):
        bits = self[register] = self._declared[register.rstrip("0123456789")]
        return bits


class Threads:
    """A register is an array that broadcasts to [programs, threads], so a value that threads share is held once."""

    def __init__(self, kernel, launch, programs, global_memory, parameters):
        self.shape = (len(programs), launch.threads)
        self.warps_per_program = launch.threads // WARP
        self.warps = programs[:, None] * self.warps_per_program + np.arange(launch.threads) // WARP
        self.global_memory, self.parameters = global_memory, parameters
        self.shared_memory = SharedMemory(programs, launch.shared_bytes, self.warps_per_program)
        self.copies, self.committed = [], np.zeros(self.shape, int)  # of `cp.async`
        self.lanes = None
        """The threads that take the present instruction, or None for all."""
        self.others_live = False
        """Whether any of the other threads will run again, and so needs its registers kept."""

        thread = np.arange(launch.threads)[None]
        special = {"%tid.x": thread, "%laneid": thread % WARP, "global_smem": [[SHARED_BASE]]}
        for axis, size, index in zip("xyz", launch.grid, np.unravel_index(programs, launch.grid, "F"), strict=True):
            special |= {f"%ctaid.{axis}": index[:, None], f"%nctaid.{axis}": [[size]]}
        self._registers = {name: np.array(value, np.uint32) for name, value in special.items()}
        self._widths = _Widths(kernel.register_bits)

    def bits(self, operand, bits):
        """A register's or a literal's lowest `bits`."""
        if (value := self._registers.get(operand)) is not None:
            return resize(value, bits)
        return literal(operand, bits) if operand[0] in "-0123456789" else resize(_UNSET[self._widths[operand]], bits)

    def read(self, operand, type):
        return type.decode(self.bits(operand, type.bits))

    def set_bits(self, register, value, signed=False):
        if register == "_":
            return
        bits = self._widths[register]
        value = resize(value, bits, signed)
        if self.others_live:
            value = np.where(self.lanes, value, self._registers.get(register, _UNSET[bits]))
        self._registers[register] = value

    def write(self, register, type, value):
        self.set_bits(register, type.encode(value), type.signed)

    def everywhere(self, value):
        return value if value.shape == self.shape else np.broadcast_to(value, self.shape)

    def active(self, value):
        """[programs, threads] -> one entry for each thread that takes the present instruction."""
        return self.everywhere(value).ravel() if self.lanes is None else self.everywhere(value)[self.lanes]

    def spread(self, rows):
        """The inverse of `active`, for rows of any shape."""
        if self.lanes is None:
            return rows.reshape(*self.shape, *rows.shape[1:])
        spread = np.zeros((*self.shape, *rows.shape[1:]), rows.dtype)
        spread[self.lanes] = rows
        return spread

    def address(self, address, shared):
        bits = 32 if shared else 64
        return self.bits(address.base, bits) + UNSIGNED[bits](address.offset % (1 << bits))

    def barrier(self):
        def still_waiting(warps):
            return ~self.lanes[(warps - self.warps[0, 0]) // self.warps_per_program, 0]

        for buffer in (self.shared_memory.buffer, *self.global_memory.buffers):
            buffer.barrier(None if self.lanes is None else still_waiting)
