"""Global and shared memory, which refuse a stray access and keep a log for `races`."""

import ctypes
from functools import cache

import numpy as np

from tests.ptx.emulator import races
from tests.ptx.emulator.faults import StrayAccess

_TAG_SHIFT = 48  # above any address of the host
SHARED_BASE = 1024  # where `global_smem` lies; zero would hide a forgotten base


class Buffer:
    """Bytes whose start and length are multiples of 16, the widest access."""

    def __init__(self, data):
        self.data = data
        self.since_barrier = []

    def access(self, access):
        """Returns the bytes read, as [threads, width]."""
        if (access.offsets % access.width).any():
            raise StrayAccess(f"an address is not a multiple of {access.width}")
        self.since_barrier.append(access)
        rows = self.data.reshape(-1, access.width)
        if access.written is None:
            return rows.take(access.offsets // access.width, axis=0)
        rows[access.offsets // access.width] = access.written
        return None

    def barrier(self, still_waiting=None):
        """`still_waiting` tells, for an array of warps, which are in programs that have not come to this barrier."""
        races.check_warps(self.since_barrier, len(self.data))
        kept = [] if still_waiting is None else [a.of(still_waiting(a.warps)) for a in self.since_barrier]
        self.since_barrier = [access for access in kept if len(access.warps)]


class SharedMemory:
    """That of several programs. It starts as NaN in every floating type."""

    def __init__(self, programs, size, warps_per_program):
        self._size, self._stride = size, -(-size // 16) * 16
        self._first_program, self._warps_per_program = programs[0], warps_per_program
        self.buffer = Buffer(np.full(len(programs) * self._stride, 0xFF, np.uint8))

    def access(self, instruction, addresses, width, warps, written=None):
        offsets = addresses.astype(np.int64) - SHARED_BASE
        if len(offsets) and (offsets.min() < 0 or offsets.max() + width > self._size):
            raise StrayAccess(f"an address lies outside the program's {self._size} bytes of shared memory")
        offsets += (warps // self._warps_per_program - self._first_program) * self._stride
        return self.buffer.access(races.Access(instruction, width, offsets, warps, written))


class _Argument:
    """The part of a buffer that one pointer argument may reach: its tensor's elements, and not the gaps between."""

    def __init__(self, name, tensor, buffer, start):
        self.buffer, self.start, self.first, self.itemsize = buffer, start, tensor.data_ptr(), tensor.itemsize
        self.description = f"{name}, of shape {tuple(tensor.shape)} and strides {tensor.stride()}"
        owned = np.zeros(len(buffer.data), bool)
        strides = [stride * tensor.itemsize for stride in tensor.stride()]
        elements = owned[self.first - start :]
        np.lib.stride_tricks.as_strided(elements, (*tensor.shape, tensor.itemsize), (*strides, 1))[...] = True
        # One more entry, for every address beyond the buffer.
        self._owned = cache(lambda width: np.append(owned.reshape(-1, width).all(1), False))

    def offsets(self, addresses, width):
        offsets = addresses % (1 << _TAG_SHIFT) - self.start
        inside = self._owned(width)[(offsets // width).clip(-1, len(self.buffer.data) // width)]
        if not inside.all():
            element = (offsets[~inside][0] + self.start - self.first) // self.itemsize
            raise StrayAccess(f"{width} bytes at element {element} lie outside {self.description}")
        return offsets


class GlobalMemory:
    """The tensors of one launch.

    Each pointer carries the number of its argument in its high bits. So an access is checked against the very tensor
    that its address was computed from, even where it lands in another.
    """

    def __init__(self):
        self._buffers, self._arguments, self._log = {}, {}, {}

    def pointer(self, name, address, tensor):
        """What to give the kernel in place of `address`, which lies in `tensor`."""
        storage = tensor.untyped_storage()
        start, end = storage.data_ptr() // 16 * 16, -(-(storage.data_ptr() + storage.nbytes()) // 16) * 16
        if start not in self._buffers:
            data = np.frombuffer((ctypes.c_uint8 * (end - start)).from_address(start), np.uint8)
            self._buffers[start] = Buffer(data)
        tag = len(self._arguments) + 1
        self._arguments[tag] = _Argument(name, tensor, self._buffers[start], start)
        return tag << _TAG_SHIFT | address

    def access(self, instruction, addresses, width, warps, written=None):
        addresses = addresses.view(np.int64)
        tags, read = addresses >> _TAG_SHIFT, np.empty((len(addresses), width), np.uint8)
        uniform = len(tags) and (tags == tags[0]).all()
        for tag, rows in [(tags[0], slice(None))] if uniform else [(tag, tags == tag) for tag in np.unique(tags)]:
            if (argument := self._arguments.get(tag)) is None:
                raise StrayAccess(f"the address {addresses[rows][0]:#x} comes from no tensor")
            offsets = argument.offsets(addresses[rows], width)
            access = races.Access(instruction, width, offsets, warps[rows], None if written is None else written[rows])
            self._log.setdefault(argument.buffer, []).append(access)
            if (data := argument.buffer.access(access)) is not None:
                read[rows] = data
        return read

    @property
    def buffers(self):
        return list(self._buffers.values())

    def check_programs(self, warps_per_program):
        for buffer, accesses in self._log.items():
            races.check_programs(accesses, len(buffer.data), warps_per_program)
