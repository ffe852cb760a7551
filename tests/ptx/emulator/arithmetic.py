"""Instructions in which each thread computes from its own registers."""

import numpy as np

from tests.ptx.emulator.numbers import TYPES, flush, join, split
from tests.ptx.emulator.table import carries_out

PRED, U32 = TYPES["pred"], TYPES["u32"]


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # integers round towards zero


_FORMULAS = {
    "add": np.add,
    "sub": np.subtract,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a.astype(np.float64)),
}


def _apply(formula, threads, instruction, result, *operands):
    (type,) = instruction.types
    values = [threads.read(operand, type) for operand in operands]
    value = flush(formula(*map(flush, values))) if "ftz" in instruction.modifiers else formula(*values)
    threads.write(result, type, value)


@carries_out(*_FORMULAS, modifiers="rn|ftz|approx|full")
def formula(threads, instruction, *operands):
    _apply(_FORMULAS[instruction.opcode], threads, instruction, *operands)


@carries_out("min", "max", modifiers="ftz|NaN|relu")
def extreme(threads, instruction, *operands):
    ignoring_nan, keeping_nan = (np.fmin, np.minimum) if instruction.opcode == "min" else (np.fmax, np.maximum)
    choose = keeping_nan if "NaN" in instruction.modifiers else ignoring_nan
    clamped = "relu" in instruction.modifiers
    _apply((lambda a, b: np.maximum(choose(a, b), 0)) if clamped else choose, threads, instruction, *operands)


@carries_out("fma", modifiers="rn|rm|ftz")
def multiply_add(threads, instruction, *operands):
    def fused(a, b, c):
        exact = a.astype(np.float64) * b + c
        if "rm" not in instruction.modifiers:
            return exact
        nearest = exact.astype(np.float32)
        return np.where(nearest > exact, np.nextafter(nearest, -np.inf), nearest)

    _apply(fused, threads, instruction, *operands)


@carries_out("mul", "mad", modifiers="rn|ftz|lo|hi|wide")
def multiply(threads, instruction, result, a, b, addend=None):
    (type,) = instruction.types
    if type.floating:
        _apply(np.multiply, threads, instruction, result, a, b)
        return
    a, b = threads.read(a, type), threads.read(b, type)
    if "wide" in instruction.modifiers:
        type = TYPES[f"{type.name[0]}{2 * type.bits}"]
        product = type.decode(type.encode(a)) * b
    elif "hi" in instruction.modifiers:
        wide = object if type.bits == 64 else f"{a.dtype.kind}8"  # Python's integers have any width
        product = (a.astype(wide) * b.astype(wide) >> type.bits).astype(a.dtype)
    else:
        product = a * b
    threads.write(result, type, product if addend is None else product + threads.read(addend, type))


@carries_out("shl", "shr")
def shift(threads, instruction, result, value, count):
    (type,) = instruction.types
    value = threads.read(value, type)
    count = np.minimum(threads.read(count, U32), type.bits).astype(value.dtype)
    threads.write(result, type, value << count if instruction.opcode == "shl" else value >> count)


def _doubleword(threads, low, high):
    return threads.read(high, U32).astype(np.uint64) << 32 | threads.read(low, U32)


@carries_out("shf", modifiers="l|r|wrap")
def funnel_shift(threads, instruction, result, low, high, count):
    both, count = _doubleword(threads, low, high), threads.read(count, U32) & 31
    threads.write(result, U32, both << count >> 32 if "l" in instruction.modifiers else both >> count)


@carries_out("prmt")
def permute_bytes(threads, instruction, result, low, high, selectors):
    """Each nibble picks one of eight bytes, or with its top bit that byte's sign."""
    nibbles = threads.read(selectors, U32)[..., None] >> np.arange(0, 16, 4, np.uint32) & 15
    picked = (_doubleword(threads, low, high)[..., None] >> 8 * (nibbles & 7)).astype(np.uint8)
    threads.set_bits(result, join(np.where(nibbles & 8, (picked >> 7) * 255, picked)))


@carries_out("bfe")
def extract_bits(threads, instruction, result, value, position, length):
    (type,) = instruction.types
    value = threads.read(value, type)
    position, length = (threads.read(operand, U32).astype(value.dtype) for operand in (position, length))
    above = np.maximum(type.bits - position, length) - length
    threads.write(result, type, value << above >> (above + position))


@carries_out("bfi")
def insert_bits(threads, instruction, result, *operands):
    (type,) = instruction.types
    field, base, position, length = (threads.read(operand, type) for operand in operands)
    mask = (1 << length) - 1 << position
    threads.write(result, type, base & ~mask | field << position & mask)


_ORDERED = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b),
}
# Each of these is true of NaN, being the negation of one above.
_UNORDERED = {"neu": "eq", "equ": "ne", "geu": "lt", "gtu": "le", "leu": "gt", "ltu": "ge", "nan": "num"}


@carries_out("setp", modifiers="|".join([*_ORDERED, *_UNORDERED]))
def compare(threads, instruction, result, a, b):
    (type,), (relation,) = instruction.types, instruction.modifiers
    holds = _ORDERED[_UNORDERED.get(relation, relation)](threads.read(a, type), threads.read(b, type))
    holds = ~holds if relation in _UNORDERED else holds
    if type.name.endswith("x2"):
        for half, predicate in enumerate(result.split("|")):
            threads.set_bits(predicate, holds[..., half])
    else:
        threads.set_bits(result, holds)


@carries_out("selp")
def select(threads, instruction, result, a, b, condition):
    bits = instruction.types[0].bits
    threads.set_bits(result, np.where(threads.bits(condition, 1), threads.bits(a, bits), threads.bits(b, bits)))


def _stack(values):
    return np.stack(np.broadcast_arrays(*values), axis=-1)


@carries_out("mov", "cvta", modifiers="to|global")
def move(threads, instruction, result, source):
    bits = instruction.types[0].bits
    if isinstance(result, list):
        parts = split(threads.bits(source, bits), bits // len(result))
        for index, register in enumerate(result):
            threads.set_bits(register, parts[..., index])
    elif isinstance(source, list):
        threads.set_bits(result, join(_stack([threads.bits(part, bits // len(source)) for part in source])))
    else:
        threads.set_bits(result, threads.bits(source, bits))


_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@carries_out("cvt", modifiers="|".join(["rn|rna|ftz|sat", *_TO_WHOLE]))
def convert(threads, instruction, result, *sources):
    target, source = instruction.types
    values = [threads.read(operand, source) for operand in sources]
    value = _stack(values[::-1]) if len(values) == 2 else values[0]  # the first operand is the upper half
    if "ftz" in instruction.modifiers:
        value = flush(value)
    for rounding in instruction.modifiers & _TO_WHOLE.keys():
        value = _TO_WHOLE[rounding](value)
    if not target.floating and (source.floating or "sat" in instruction.modifiers):
        limits = np.iinfo(f"{'int' if target.signed else 'uint'}{target.bits}")
        value = np.nan_to_num(value.astype(np.longdouble)).clip(limits.min, limits.max)
    elif "sat" in instruction.modifiers:
        value = np.nan_to_num(value).clip(0, 1)
    threads.write(result, target, value)
