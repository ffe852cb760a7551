"""Instructions that the lanes of a warp carry out together: barriers, shuffles and the tensor cores.

A fragment is a register read across a warp: 8 rows of 16 bytes, with four lanes to a row.
"""

import re
from functools import cache

import numpy as np

from tests.ptx.emulator.faults import Unsupported
from tests.ptx.emulator.numbers import TYPES, UNSIGNED
from tests.ptx.emulator.table import carries_out
from tests.ptx.emulator.threads import WARP

F32, U32 = TYPES["f32"], TYPES["u32"]
WARPGROUP = 4 * WARP
_LANES = np.arange(WARP)


def _by_warp(threads, value):
    """[the warps that take this instruction, 32]"""
    return threads.active(value).reshape(-1, WARP)


def _set_by_warp(threads, register, bits):
    threads.set_bits(register, threads.spread(bits.reshape(-1)))


@carries_out("bar", "barrier", modifiers="sync|warp|aligned", together="program")
def barrier(threads, instruction, number):
    if "warp" not in instruction.modifiers:
        threads.barrier()


@carries_out("shfl", modifiers="sync|bfly|idx|up", together="warp")
def shuffle(threads, instruction, result, value, lane, clamp, members):
    if (clamp, members) != ("0" if "up" in instruction.modifiers else "31", "-1"):
        raise Unsupported("a shuffle within part of a warp")
    lane = _by_warp(threads, threads.read(lane, U32)).astype(np.int64) % WARP
    if "bfly" in instruction.modifiers:
        lane = _LANES ^ lane
    elif "up" in instruction.modifiers:
        lane = np.where(lane <= _LANES, _LANES - lane, _LANES)
    _set_by_warp(threads, result, np.take_along_axis(_by_warp(threads, threads.read(value, U32)), lane, axis=1))


@carries_out("redux", modifiers="sync|add|min|max", together="warp")
def reduce(threads, instruction, result, value, members):
    (type,), (operation,) = instruction.types, instruction.modifiers - {"sync"}
    values = _by_warp(threads, threads.read(value, type))
    reduced = {"add": np.sum, "min": np.min, "max": np.max}[operation](values, axis=1)
    _set_by_warp(threads, result, type.encode(reduced).repeat(WARP))


def _fragments(threads, registers):
    """[warps, len(registers), 8, 4] words."""
    words = np.stack([_by_warp(threads, threads.bits(register, 32)) for register in registers], axis=1)
    return words.reshape(-1, len(registers), 8, 4)


def _set_fragments(threads, registers, fragments):
    for index, register in enumerate(registers):
        _set_by_warp(threads, register, fragments[:, index])


@carries_out("ldmatrix", "stmatrix", modifiers="sync|aligned|m8n8|x[124]|trans|shared(::cta)?", together="warp")
def move_fragments(threads, instruction, *operands):
    """Each of the first lanes gives the address of one row."""
    loads = instruction.opcode == "ldmatrix"
    registers, address = operands if loads else operands[::-1]
    rows, warps = (
        _by_warp(threads, x)[:, : 8 * len(registers)].ravel() for x in (threads.address(address, True), threads.warps)
    )

    def arranged(fragments):
        if "trans" not in instruction.modifiers:
            return fragments
        return np.ascontiguousarray(fragments.view(np.uint16).swapaxes(2, 3)).view(np.uint32)

    if loads:
        data = threads.shared_memory.access(instruction, rows, 16, warps)
        _set_fragments(threads, registers, arranged(data.view(np.uint32).reshape(-1, len(registers), 8, 4)))
    else:
        data = arranged(_fragments(threads, registers)).view(np.uint8).reshape(-1, 16)
        threads.shared_memory.access(instruction, rows, 16, warps, data)


def _matrix(threads, registers, type, rows):
    """[warps, rows, K], from fragments that go down the rows first and then along K."""
    values = type.decode(_fragments(threads, registers).view(UNSIGNED[type.bits])).astype(np.float64)
    blocks = values.reshape(len(values), -1, rows, values.shape[-1])
    return blocks.swapaxes(1, 2).reshape(len(values), rows, -1)


def _accumulate(threads, results, addends, product, keeps=True):
    """`product` is [warps, 16, N]. For each 8 columns, a lane holds two neighbours in one row and 8 rows below."""
    values = product.reshape(len(product), 2, 8, -1, 4, 2).transpose(0, 3, 1, 5, 2, 4).reshape(len(product), -1, 8, 4)
    _set_fragments(threads, results, F32.encode(values + np.where(keeps, F32.decode(_fragments(threads, addends)), 0)))


def _operand_type(instruction):
    if instruction.types[0] is not F32:
        raise Unsupported("a product that is not summed in float32")
    return instruction.types[1]


@carries_out("mma", modifiers="sync|aligned|m16n8k(8|16)|row|col", together="warp")
def multiply_fragments(threads, instruction, results, a, b, addends):
    type = _operand_type(instruction)
    _accumulate(threads, results, addends, _matrix(threads, a, type, 16) @ _matrix(threads, b, type, 8).swapaxes(1, 2))


@cache
def _tile_addresses(descriptor, rows, row_bytes, transposed):
    """The address of each 16 bytes of a tile, as its descriptor lays it out: [rows, row_bytes / 16].

    Rows of 16-byte pieces come in groups of 8, each row as wide as the swizzle. The descriptor has the distance between
    such groups down the rows, and between one swizzle's width and the next.
    """
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle = (16, 128, 64, 32)[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise Unsupported("a matrix descriptor with a base offset")
    down, across = (leading, stride) if transposed and swizzle == 16 else (stride, leading)
    row, column = np.arange(rows)[:, None], np.arange(0, row_bytes, 16)
    addresses = start + row // 8 * down + row % 8 * swizzle + column // swizzle * across + column % swizzle
    return addresses ^ (addresses >> 7 & swizzle // 16 - 1) << 4


def _tile(threads, instruction, descriptor, type, rows, transposed):
    """[warpgroups, rows, K] from shared memory, where K spans 32 bytes."""
    depth = 256 // type.bits
    layout = (depth, rows * type.bits // 8) if transposed else (rows, 32)
    descriptors, warps = (threads.active(x)[::WARPGROUP] for x in (threads.bits(descriptor, 64), threads.warps))
    addresses = np.stack([_tile_addresses(int(each), *layout, transposed) for each in descriptors])
    # The tile is read for all four warps, so a write by any one of them must come before a barrier.
    readers = warps.repeat(addresses[0].size)
    data = threads.shared_memory.access(instruction, addresses.ravel(), 16, readers)
    threads.shared_memory.access(instruction, addresses.ravel(), 16, readers + 1)
    tile = type.decode(data.view(UNSIGNED[type.bits])).reshape(len(warps), layout[0], -1).astype(np.float64)
    return tile.swapaxes(1, 2) if transposed else tile


@carries_out("wgmma", modifiers=r"sync|aligned|fence|(commit|wait)_group|mma_async|m64n\d+k(8|16)", together="warp")
def multiply_tiles(threads, instruction, *operands):
    """Hopper's product, by four warps. It finishes at once here, which leaves its fences and waits nothing to do."""
    if "mma_async" not in instruction.modifiers:
        return
    results, a, b, keeps, *flags = operands
    if flags[:2] != ["1", "1"]:
        raise Unsupported("a negated operand")
    type, columns = _operand_type(instruction), int(re.search(r"m64n(\d+)", instruction.text)[1])
    *_, a_transposed, b_transposed = False, False, *(flag == "1" for flag in flags[2:])
    if isinstance(a, list):
        a = _matrix(threads, a, type, 16).reshape(-1, 64, 256 // type.bits)
    else:
        a = _tile(threads, instruction, a, type, 64, a_transposed)
    product = a @ _tile(threads, instruction, b, type, columns, b_transposed).swapaxes(1, 2)
    keeps = _by_warp(threads, threads.bits(keeps, 1)).reshape(-1, 1, 8, 4)
    _accumulate(threads, results, results, product.reshape(-1, 16, columns), keeps)
